"""The hardware marks. The machine is not looked at until a test that has one is about to run."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

if TYPE_CHECKING:
    from treadle_qualify.hardware import Device

DECLARATIONS = (
    "skip_less_device(n): needs n CUDA or Ascend devices",
    "skip_less_device_memory(mib): needs this many MiB on each device that it uses",
    "skip_less_host_memory(mib): needs this many MiB of the host's memory",
    "skip_less_mpi_world_size(n): needs n MPI ranks or, outside mpirun, n devices",
    "skip_device_not_contain(words): needs devices with one of these words in their name",
    "skip_pre_ada: needs SM 89 or later",
    "support_fp8: needs SM 89 or later",
    "skip_pre_hopper: needs SM 90 or later",
    "skip_pre_blackwell: needs SM 100 or later",
    "skip_post_blackwell: needs a device before SM 100",
    "skip_nvlink_inactive: needs NVLink",
)
_NAMES = frozenset(line.partition(":")[0].partition("(")[0] for line in DECLARATIONS)
_FIRST_SM = {"skip_pre_ada": 89, "support_fp8": 89, "skip_pre_hopper": 90, "skip_pre_blackwell": 100}
_BLACKWELL = 100


class Unmet(pytest.skip.Exception):  # type: ignore[name-defined, misc]
    """The skip that --require-hardware turns into a failure."""


def unmet(need: str, found: str) -> NoReturn:
    """Skips the test for want of something, or fails it under --require-hardware."""
    raise Unmet(f"needs {need}; found {found}")


def get_device_count() -> int:
    return len(_devices())


def get_device_memory() -> int:
    """The first device's MiB, or 0."""
    return next((device.memory_mib or 0 for device in _devices()), 0)


def get_sm_version() -> int:
    """The first device's architecture, such as 90, or 0."""
    return next((device.sm or 0 for device in _devices()), 0)


def skip_fp8_pre_ada(use_fp8: bool) -> None:
    if use_fp8:
        _check_architecture(_FIRST_SM["skip_pre_ada"], _devices()[:1])


def skip_fp4_pre_blackwell(use_fp4: bool) -> None:
    if use_fp4:
        _check_architecture(_BLACKWELL, _devices()[:1])


def check(item: pytest.Item) -> None:
    """Raises Unmet unless the machine has what the item's closest mark of each name asks for."""
    marks = {mark.name: mark for mark in reversed(list(item.iter_markers())) if mark.name in _NAMES}
    if mark := marks.pop("skip_less_host_memory", None):
        from treadle_common import host

        if (found := host.available_memory() >> 20) < (need := _amount(mark)):
            unmet(f"{need:,} MiB of host memory", f"{found:,} MiB available")
    count = _amount(marks["skip_less_device"]) if "skip_less_device" in marks else 1
    if mark := marks.get("skip_less_mpi_world_size"):
        if (ranks := int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))) == 1:
            count = max(count, _amount(mark))
        elif ranks < _amount(mark):
            unmet(f"{_amount(mark)} MPI ranks", str(ranks))
    if marks:
        _check_devices(marks, count)


def _check_devices(marks: dict[str, pytest.Mark], count: int) -> None:
    from treadle_qualify import hardware

    used = _devices()[: max(count, 1)]
    memory = _amount(marks["skip_less_device_memory"]) if "skip_less_device_memory" in marks else 0
    counted = "skip_less_device" in marks or "skip_less_mpi_world_size" in marks
    too_few = len(used) < count and (counted or memory)
    if too_few or any((device.memory_mib or 0) < memory for device in used):
        need = f"{count} device{'s' * (count != 1)}" + (f" of {memory:,} MiB" if memory else "")
        unmet(need, _describe(_devices()))
    if mark := marks.get("skip_device_not_contain"):
        given = _argument(mark)
        words = [given] if isinstance(given, str) else list(given)
        if not used or not all(any(word in device.name for word in words) for device in used):
            unmet(f"a device named {' or '.join(words)}", _describe(used))
    for name in _FIRST_SM.keys() & marks.keys():
        _check_architecture(_FIRST_SM[name], used)
    if "skip_post_blackwell" in marks and any((device.sm or 0) >= _BLACKWELL for device in used):
        unmet(f"a device before SM {_BLACKWELL}", _describe(used))
    if "skip_nvlink_inactive" in marks and not (used and hardware.nvlink_is_active(used[0])):
        unmet("active NVLink", "none on " + _describe(used) if used else _describe(used))


def _check_architecture(first: int, used: Sequence["Device"]) -> None:
    if not used or any((device.sm or 0) < first for device in used):
        unmet(f"SM {first} or later", _describe(used))


def _devices() -> Sequence["Device"]:
    from treadle_qualify import hardware

    return hardware.visible_devices()


def _describe(devices: Sequence["Device"]) -> str:
    from treadle_qualify import hardware

    kinds = [
        f"{device.name} ({f'{device.memory_mib:,} MiB' if device.memory_mib else 'memory unknown'}"
        + (f", SM {device.sm})" if device.sm else ")")
        for device in devices
    ]
    counted = ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))
    return (counted or "0 CUDA or Ascend devices") + hardware.masks()


def _argument(mark: pytest.Mark) -> Any:
    given = [*mark.args, *mark.kwargs.values()]
    if len(given) != 1:
        pytest.fail(f"{mark.name} takes one argument, not {len(given)}", pytrace=False)
    return given[0]


def _amount(mark: pytest.Mark) -> int:
    amount = _argument(mark)
    if not isinstance(amount, int | float) or not 0 <= amount < float("inf"):
        pytest.fail(f"{mark.name} takes a number from 0, not {amount!r}", pytrace=False)
    return int(amount)
