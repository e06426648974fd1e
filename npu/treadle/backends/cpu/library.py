"""Loads the best kernel library for this processor, and runs calls on its threads."""

import ctypes
import functools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

from treadle.backends.cpu import abi
from treadle_common.errors import TreadleError, UserError

FOLDER = Path(__file__).parent
_FASTEST_FIRST = ("avx512_vnni", "avx2", "arm_dotprod", "portable")


def supported_instruction_sets() -> list[str]:
    """Fastest first."""
    return [name for name in _FASTEST_FIRST if _load("portable").treadle_supports(name.encode())]


class Program:
    """Calls in the form that the library replays."""

    def __init__(self, calls: Sequence[abi.Call]) -> None:
        self.calls = calls
        self.entries = (abi.CallEntry * len(calls))(
            *(abi.CallEntry(call.kernel, ctypes.addressof(call.args)) for call in calls)
        )


class Kernels:
    """One library and one pool of threads. TREADLE_KERNELS overrides the choice of instruction set."""

    def __init__(self, threads: int) -> None:
        supported = supported_instruction_sets()
        self.instruction_set = os.environ.get("TREADLE_KERNELS", "").lower() or supported[0]
        if self.instruction_set not in supported:
            raise UserError(f"TREADLE_KERNELS is {self.instruction_set}; this processor runs {', '.join(supported)}")
        self._library = _load(self.instruction_set)
        self._pool = self._library.treadle_pool_create(threads)
        if not self._pool:
            raise UserError(f"the system refused to start {threads} threads; lower --threads")
        # Not at exit, when a daemon thread may still be inside a step.
        weakref.finalize(self, self._library.treadle_pool_destroy, self._pool).atexit = False

    def replay(self, program: Program) -> None:
        """One native call, during which the GIL is released."""
        self._library.treadle_run(self._pool, program.entries, len(program.calls))

    def run(self, *calls: abi.Call) -> None:
        self.replay(Program(calls))


@functools.cache
def _load(instruction_set: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(FOLDER / f"libkernels_{instruction_set}.so"))
    except OSError as error:
        raise TreadleError(f"cannot load the CPU kernels ({error}); install Treadle again") from error
    library.treadle_supports.restype = ctypes.c_bool
    library.treadle_pool_create.restype = ctypes.c_void_p
    library.treadle_pool_destroy.argtypes = (ctypes.c_void_p,)
    library.treadle_run.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    return library
