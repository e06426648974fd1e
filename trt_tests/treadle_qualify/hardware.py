"""The accelerators that a test's processes would see: their names, memory and architecture."""

import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from treadle_common import devices
from treadle_common.errors import TreadleError

_QUERY_SECONDS = 60
_MASKS = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Device:
    """None stands for what the driver does not report."""

    name: str
    memory_mib: int | None = None
    sm: int | None = None
    uuid: str | None = None


def visible_devices(root: Path = Path("/")) -> tuple[Device, ...]:
    """The CUDA devices, or else the Ascend ones, in the order of their masks. `root` holds dev/."""
    return _survey(root, *((name, os.environ[name]) for name in ("PATH", *_MASKS) if name in os.environ))


def masks() -> str:
    """The variables that hide devices, as a remark for the end of a message."""
    given = [f"{name}={os.environ[name]!r}" for name in _MASKS if name in os.environ]
    return f" ({', '.join(given)})" if given else ""


def nvlink_is_active(device: Device) -> bool:
    status = _query("nvidia-smi", "nvlink", "-s", "-i", device.uuid) if device.uuid else ""
    return "Link " in status and "inactive" not in status.lower()


@functools.cache
def _survey(root: Path, *variables: tuple[str, str]) -> tuple[Device, ...]:
    environment = dict(variables)
    return tuple(_cuda(devices.cuda_devices(environment)) or _ascend(devices.ascend_devices(environment, root)))


def _cuda(names: list[str]) -> list[Device]:
    if not names:
        return []
    table = _query("nvidia-smi", "--query-gpu=uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits")
    gpus = [
        Device(name, _number(memory), _number(capability.replace(".", "")), uuid)
        for uuid, name, memory, capability in re.findall(r"^(GPU-\S+), (.+), (.+), (.+)$", table, re.MULTILINE)
    ]

    def find(entry: str) -> Device:
        for index, gpu in enumerate(gpus):
            if entry == str(index) or str(gpu.uuid).startswith(entry):
                return gpu
        # A MIG slice has no row. It has its GPU's architecture, but not its memory.
        architectures = {gpu.sm for gpu in gpus}
        return Device(f"CUDA device {entry}", sm=architectures.pop() if len(architectures) == 1 else None)

    return [find(entry) for entry in names]


def _ascend(names: list[str]) -> list[Device]:
    if not names:
        return []
    # The columns are the card, the chip on it, the chip's logical id and its name. A card's controller has no id.
    chips = re.findall(r"^[ \t]*(\d+)[ \t]+(\d+)[ \t]+(\d+)[ \t]+(\S.*)", _query("npu-smi", "info", "-m"), re.MULTILINE)
    chips.sort(key=lambda chip: int(chip[2]))

    def find(index: int) -> Device:
        if index >= len(chips):
            return Device(f"Ascend device {index}")
        card, chip, _, name = chips[index]
        memory = _query("npu-smi", "info", "-t", "memory", "-i", card, "-c", chip)
        sizes = [int(size) for size in re.findall(r"HBM Capacity\(MB\)\s*:\s*(\d+)", memory)]
        sizes += [int(size) for size in re.findall(r"Capacity\(MB\)\s*:\s*(\d+)", memory)]
        return Device(name.strip(), next(filter(None, sizes), None))

    return [find(int(name)) for name in names]


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _query(program: str, *arguments: str) -> str:
    if not shutil.which(program):
        return ""
    try:
        answer = subprocess.run(
            [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_QUERY_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise TreadleError(f"{program} gave no answer in {_QUERY_SECONDS} s; check the driver") from error
    return "" if answer.returncode else answer.stdout
