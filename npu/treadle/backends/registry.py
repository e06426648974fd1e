"""The backends by name. One is imported only when it is chosen, since it needs its kernels or its vendor's package."""

import importlib
from typing import NamedTuple

from treadle.backends.interface import AnyBackend, Setup
from treadle.weights.formats import FORMATS, Format, Int4Weight, Int8Weight


class Entry(NamedTuple):
    path: str
    formats: tuple[Format, ...]
    """Those of Treadle's own that it multiplies by, beside floats."""
    has_blocks: bool = False
    """Whether it has kernels for the formats of other programs."""

    def make(self, setup: Setup) -> AnyBackend:
        module, _, name = f"{__package__}.{self.path}".rpartition(".")
        backend: AnyBackend = getattr(importlib.import_module(module), name)(setup)
        return backend


BACKENDS = {
    "reference": Entry("reference.ReferenceBackend", FORMATS),
    "cpu": Entry("cpu.backend.CpuBackend", (Int8Weight, Int4Weight), has_blocks=True),
    "cuda": Entry("cuda.backend.CudaBackend", (Int8Weight,)),
    "ascend": Entry("ascend.backend.AscendBackend", (Int8Weight,)),
}
