"""The backends by name. One is imported only when it is chosen, since it needs its kernels or its vendor's package."""

import importlib
from collections.abc import Iterable
from typing import NamedTuple

from treadle.backends.interface import AnyBackend, Setup
from treadle.weights.formats import FORMATS, Format, Int4Weight, Int8Weight, Kept, mxfp4
from treadle.weights.formats.blocks import AFFINE_FORMATS, GGUF_FORMATS
from treadle.weights.formats.fp8 import Fp8Weight


class Entry(NamedTuple):
    path: str
    formats: tuple[Format, ...]
    """Those of Treadle's own that it multiplies by, beside floats."""
    kept: tuple[Format, ...] = ()
    """Those of other programs that it has kernels for."""

    def keeps(self, weights: Iterable[Kept | None]) -> bool:
        """Whether it can run a file whose weights are held so."""
        known = None, *self.formats, *self.kept
        return bool(self.kept) and all(each.format in known for each in weights if each)

    def make(self, setup: Setup) -> AnyBackend:
        module, _, name = f"{__package__}.{self.path}".rpartition(".")
        backend: AnyBackend = getattr(importlib.import_module(module), name)(setup)
        return backend


BACKENDS = {
    "reference": Entry("reference.ReferenceBackend", FORMATS),
    "cpu": Entry("cpu.backend.CpuBackend", (Int8Weight, Int4Weight), (*GGUF_FORMATS.values(), *AFFINE_FORMATS)),
    "cuda": Entry("cuda.backend.CudaBackend", (Int8Weight, Int4Weight), (*AFFINE_FORMATS, Fp8Weight, mxfp4.FORMAT)),
    "ascend": Entry("ascend.backend.AscendBackend", (Int8Weight,)),
}
