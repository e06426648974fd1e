"""How the two graph compilers are set up, for the runtime's decode and for the JIT."""

from collections.abc import Callable
from typing import Any

import torch

from treadle.backends.ascend.device import torch_npu
from treadle.backends.ascend.scopes import Mode, torchair
from treadle.backends.ascend.switches import Switches

Compiler = Callable[..., Callable[..., torch.Tensor]]


def ge_config() -> Any:
    config = torchair().CompilerConfig()
    config.experimental_config.topology_sorting_strategy = "StableRDFS"
    return config


def for_decode(mode: Mode, switches: Switches) -> tuple[Compiler, dict[str, Any]]:
    """A function like `torch.compile`, and its keywords."""
    if mode == "ge_graph":
        config = ge_config()
        # The weights never move, and attention is tiled on the device, from lengths that change.
        config.experimental_config.frozen_parameter = True
        config.experimental_config.tiling_schedule_optimize = True
        if switches.enable_cache_compile:
            settings = {"config": config, "cache_dir": str(switches.cache_folder), "ge_cache": True}
            return torchair().inference.cache_compile, settings
        return torch.compile, {"backend": torchair().get_npu_backend(compiler_config=config), "fullgraph": True}
    options = {
        "frozen_parameter": True,
        "static_kernel_compile": switches.enable_static_kernel,
        "super_kernel_optimize": switches.enable_superkernel,
    }
    if switches.enable_cache_compile:
        settings = {"options": options, "cache_dir": str(switches.cache_folder)}
        return torch_npu().npu.npugraph_ex.inference.cache_compile, settings
    return torch.compile, {"backend": "npugraph_ex", "options": options, "fullgraph": True}
