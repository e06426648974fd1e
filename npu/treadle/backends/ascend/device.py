"""Finds torch_npu and a device."""

import gc
import importlib
import sys
from typing import Any

import torch

from treadle_common.errors import UserError


def torch_npu() -> Any:
    """The module. Importing it also makes `torchair` importable."""
    if module := sys.modules.get("torch_npu"):  # Dynamo can follow this, and not the import below.
        return module
    try:
        return importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            raise UserError("an Ascend NPU needs CANN and the torch-npu package, which is not installed") from None
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"torch_npu cannot be loaded ({cause}); install CANN and source its set_env.sh") from None


def open_device(local_rank: int) -> torch.device:
    """Makes this rank's NPU the current one. It may be shown only its own."""
    npu = torch_npu().npu
    if not (count := npu.device_count()):
        raise UserError(
            "--device npu needs an Ascend NPU, and torch_npu sees none; "
            "check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
        )
    npu.set_device(local_rank % count)
    return torch.device("npu", local_rank % count)


def free_memory(device: torch.device) -> int:
    """In bytes. A model that was dropped counts as used until torch's allocator hands its memory back."""
    npu = torch_npu().npu
    gc.collect()
    npu.empty_cache()
    return int(npu.mem_get_info(device)[0])


def resident(tensor: torch.Tensor) -> torch.Tensor:
    """Marks what outlives a step. The graph compilers take a parameter's address as fixed, and copy other inputs."""
    return torch.nn.Parameter(tensor, requires_grad=False)
