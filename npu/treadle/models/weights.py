"""From a `Spec`'s names to tensors that a backend can use."""

import abc
import functools

import torch

from treadle.backends.interface import Backend, Matrix, Norm, Projection, Table
from treadle.checkpoint.tensors import Tensors
from treadle.models.spec import Linear, MatrixSpec, NormSpec, Part, Spec, VectorSpec
from treadle.quant.int4 import Int4Weight
from treadle.quant.int8 import GROUP, Int8Weight

_VOCABULARY_MATRICES = ("model.embed_tokens", "lm_head")


class Weights(abc.ABC):
    def __init__(self, tensors: Tensors, backend: Backend) -> None:
        self.backend = backend
        self._tensors = tensors
        self._shared: dict[str, dict[str, torch.Tensor]] = {}

    def matrix(self, spec: MatrixSpec) -> Matrix:
        first = spec.stack[0][0]
        if not (self.backend.formats.int4 and isinstance(first, Linear) and keeps_int8(spec)):
            return self._matrix(spec)
        # A tied head and its embedding are one matrix.
        if first.name not in self._shared:
            self._shared[first.name] = self._matrix(spec).tensors
        return Matrix(spec.layout, self._shared[first.name])

    def vector(self, spec: VectorSpec) -> torch.Tensor:
        return self.backend.vector(self._tensors.floats(spec.name, (spec.size,)))

    def norm(self, spec: NormSpec) -> Norm:
        return Norm(self.vector(spec), spec.eps)

    def table(self, spec: Spec) -> Table:
        if self._is_table_packed(spec):
            return self.matrix(MatrixSpec([[spec.embedding]]))
        table = self._embedding(spec, spec.embedding_rows or slice(0, spec.vocabulary))
        dtype = self.backend.formats.dtype
        return self.backend.table(table if dtype == torch.float32 else table.to(dtype))

    def _is_table_packed(self, spec: Spec) -> bool:
        # A rank looks its slice up in plain torch, which needs floats.
        return self.backend.formats.int4 and not spec.embedding_rows

    @abc.abstractmethod
    def _matrix(self, spec: MatrixSpec) -> Matrix: ...

    @abc.abstractmethod
    def _embedding(self, spec: Spec, rows: slice) -> torch.Tensor: ...


class CheckpointWeights(Weights):
    """Has the backend pack each matrix."""

    def _matrix(self, spec: MatrixSpec) -> Matrix:
        formats, wide = self.backend.formats, keeps_int8(spec)
        wanted = Int4Weight if formats.int4 and not wide else Int8Weight
        is_quantised = formats.int8 and not spec.exact

        # Consecutive parts often lie in one tensor, which is then read once.
        @functools.lru_cache(maxsize=1)
        def read(linear: Linear) -> Projection:
            weight = self._tensors.weight(linear.name, linear.shape)
            if not isinstance(weight, torch.Tensor) and not (is_quantised and isinstance(weight, wanted)):
                weight = weight.restored(linear.shape[-1])
            bias = self._tensors.floats(f"{linear.name}.bias", linear.shape[:1]) if linear.bias else None
            return Projection(weight, bias, wide)

        def projection(part: Linear | Part) -> Projection:
            if isinstance(part, Linear):
                return read(part)
            whole = read(part.linear)
            weight = whole.weight[part.rows if part.expert is None else (part.expert, part.rows)]
            bias = None if whole.bias is None else whole.bias[part.rows] * part.has_bias
            if part.columns:
                weight = _columns(weight, part.columns)
            return Projection(weight.T if part.transposed and isinstance(weight, torch.Tensor) else weight, bias, wide)

        return self.backend.matrix(spec.layout, ([projection(part) for part in parts] for parts in spec.stack))

    def _embedding(self, spec: Spec, rows: slice) -> torch.Tensor:
        name, shape = spec.embedding.name, spec.embedding.shape
        if not self._tensors.is_quantised(f"{name}.weight"):
            return self._tensors.floats(f"{name}.weight", shape)[rows]
        weight = self._tensors.weight(name, shape)[rows]
        assert isinstance(weight, Int8Weight)
        return weight.restored(spec.width)


def _columns(weight: torch.Tensor | Int8Weight | Int4Weight, columns: slice) -> torch.Tensor | Int8Weight | Int4Weight:
    if isinstance(weight, torch.Tensor):
        return weight[:, columns].contiguous()
    return weight.groups(slice(columns.start // GROUP, -(-columns.stop // GROUP)))


class EngineWeights(Weights):
    """Maps matrices that were packed when the engine was built."""

    def _matrix(self, spec: MatrixSpec) -> Matrix:
        names = {role: f"{engine_name(spec)}.{role}" for role in ("weight", "signs", "bias")}
        held = {role: name for role, name in names.items() if role == "weight" or name in self._tensors}
        return Matrix(spec.layout, {role: self._tensors.read(name) for role, name in held.items()})

    def _is_table_packed(self, spec: Spec) -> bool:
        # A draft model's engine need not be in the backend's format.
        return self._tensors.is_quantised(f"{spec.embedding.name}.weight")

    def _embedding(self, spec: Spec, rows: slice) -> torch.Tensor:
        return self._tensors.floats(f"{spec.embedding.name}.weight", (rows.stop - rows.start, spec.width))


def keeps_int8(spec: MatrixSpec) -> bool:
    """Whether it is the head or the embedding, which every family names alike. They lose the most in int4."""
    first = spec.stack[0][0]
    return (first if isinstance(first, Linear) else first.linear).name in _VOCABULARY_MATRICES


def engine_name(spec: MatrixSpec) -> str:
    """A matrix is named after its first projection."""
    first = spec.stack[0][0]
    return f"packed.{first.name}" if isinstance(first, Linear) else f"packed.{first.linear.name}.{first.rows.start}"
