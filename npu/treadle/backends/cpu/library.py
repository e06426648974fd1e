"""Loads the best kernel library for this processor, and runs calls on its threads."""

import ctypes
import functools
import os
import weakref
from collections.abc import Sequence, Set
from pathlib import Path

from treadle.backends.cpu import abi
from treadle_common import host
from treadle_common.errors import TreadleError, UserError

FOLDER = Path(__file__).parent
_FASTEST_FIRST = ("avx512_vnni", "avx_vnni", "avx2", "arm_dotprod", "portable")
TUNED = ("avx512_vnni", "avx2")
"""The instruction sets whose kernels have been timed, and shaped by that."""
_CpuSet = ctypes.c_uint8 * 128


def supported_instruction_sets() -> list[str]:
    """Fastest first."""
    built = (name for name in _FASTEST_FIRST if name == "portable" or _path(name).exists())
    return [name for name in built if _load("portable").treadle_supports(name.encode())]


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
        places = thread_places(threads, host.numa_nodes())
        masks = (sum(1 << cpu for cpu in cpus if cpu < 1024).to_bytes(128, "little") for cpus in places)
        sets = (_CpuSet * threads)(*map(_CpuSet.from_buffer_copy, masks)) if places else None
        self._pool = self._library.treadle_pool_create(threads, sets)
        if not self._pool:
            raise UserError(f"the system refused to start {threads} threads; lower --threads")
        # Not at exit, when a daemon thread may still be inside a step.
        weakref.finalize(self, self._library.treadle_pool_destroy, self._pool).atexit = False

    def replay(self, program: Program) -> int:
        """One native call, during which the GIL is released. Returns how many barriers it had."""
        barriers: int = self._library.treadle_run(self._pool, program.entries, len(program.calls))
        return barriers

    def run(self, *calls: abi.Call) -> None:
        self.replay(Program(calls))


def thread_places(threads: int, nodes: Sequence[Set[int]]) -> list[Set[int]]:
    """The CPUs that each thread keeps to, if there are several NUMA nodes: neighbours share a node, by its size."""
    by_cpu = [node for node in nodes for _ in node]
    places = [by_cpu[rank * len(by_cpu) // threads] for rank in range(threads)] if by_cpu else []
    return places if places and places[0] != places[-1] else []


def _path(instruction_set: str) -> Path:
    return FOLDER / f"libkernels_{instruction_set}.so"


@functools.cache
def _load(instruction_set: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_path(instruction_set)))
    except OSError as error:
        raise TreadleError(f"cannot load the CPU kernels ({error}); install Treadle again") from error
    library.treadle_supports.restype = ctypes.c_bool
    library.treadle_pool_create.restype = ctypes.c_void_p
    library.treadle_pool_destroy.argtypes = (ctypes.c_void_p,)
    library.treadle_run.restype = ctypes.c_int64
    library.treadle_run.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    return library
