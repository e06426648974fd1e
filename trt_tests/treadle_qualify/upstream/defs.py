"""The modules of TensorRT-LLM's `defs` package that its tests import. A name that they lack skips whatever uses it."""

import os
import sys
import time
import types
from typing import Any, NoReturn

import psutil
import pytest

import treadle_qualify
from treadle_qualify import hardware
from treadle_qualify.marks import Unmet

_started: dict[str, float] = {}
_elapsed: dict[str, float] = {}


def _start(tag: str) -> None:
    _started[tag] = time.monotonic()


def _stop(tag: str) -> None:
    _elapsed[tag] = _elapsed.get(tag, 0) + time.monotonic() - _started.pop(tag)


def _gpu_device_list() -> list[str]:
    """As `nvidia-smi -L` lists them."""
    return [f"GPU {index}: {gpu.name} (UUID: {gpu.uuid})" for index, gpu in enumerate(hardware.visible_devices())]


# What a module has beside the package's public names.
_EXTRAS: dict[str, dict[str, object]] = {
    "defs.ci_profiler": {"start": _start, "stop": _stop, "elapsed_time_in_sec": _elapsed.get},
    "defs.conftest": {
        "get_gpu_device_list": _gpu_device_list,
        "get_host_total_memory": lambda: psutil.virtual_memory().total >> 20,
    },
    "defs.trt_test_alternative": {
        "exists": os.path.exists,
        "makedirs": os.makedirs,
        "is_linux": lambda: sys.platform == "linux",
        "is_windows": lambda: sys.platform == "win32",
        **dict.fromkeys(("print_info", "print_warning", "print_error"), print),
    },
}


def fill(module: types.ModuleType) -> None:
    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        if name in treadle_qualify.__all__:
            return getattr(treadle_qualify, name)
        return _missing(f"{module.__name__}.{name}")

    if module.__name__ != "defs":  # Whose names are its modules.
        vars(module).update(_EXTRAS.get(module.__name__, {}), __getattr__=find)


def lacking(what: str) -> Unmet:
    return Unmet(f"needs TensorRT-LLM's {what}, which treadle_qualify does not provide", allow_module_level=True)


def _missing(path: str) -> Any:
    def skip(*args: Any, **kwargs: Any) -> NoReturn:
        raise lacking(f"helper {path}")

    name = path.rpartition(".")[2]
    if name.startswith("skip_"):
        return pytest.mark.skip(reason=lacking(f"mark {path}").msg)
    if name.islower():
        vars(skip)["__test__"] = False  # Some helpers are named `test_...`, and pytest would collect them.
        return skip
    uses = ("__call__", "__contains__", "__fspath__", "__getitem__", "__iter__", "__mro_entries__", "__str__")
    return type(name, (), dict.fromkeys(uses, skip))()  # A constant or a class.
