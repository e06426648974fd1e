"""From a `Spec`'s names to tensors that a backend can use."""

import abc
import dataclasses
import functools

import torch

from treadle.backends.interface import Backend, Matrix, Norm, Projection
from treadle.checkpoint.tensors import Tensors
from treadle.models.spec import Linear, MatrixSpec, NormSpec, Part, Spec, VectorSpec
from treadle.quant.int8 import GROUP, Int8Weight


class Weights(abc.ABC):
    def __init__(self, tensors: Tensors, backend: Backend) -> None:
        self.backend = backend
        self._tensors = tensors

    @abc.abstractmethod
    def matrix(self, spec: MatrixSpec) -> Matrix: ...

    def vector(self, spec: VectorSpec) -> torch.Tensor:
        return self.backend.vector(self._tensors.floats(spec.name, (spec.size,)))

    def norm(self, spec: NormSpec) -> Norm:
        return Norm(self.vector(spec), spec.eps)

    def table(self, spec: Spec) -> torch.Tensor:
        table = self._embedding(spec, spec.embedding_rows or slice(0, spec.vocabulary))
        dtype = self.backend.formats.dtype
        return self.backend.table(table if dtype == torch.float32 else table.to(dtype))

    @abc.abstractmethod
    def _embedding(self, spec: Spec, rows: slice) -> torch.Tensor: ...


class CheckpointWeights(Weights):
    """Has the backend pack each matrix."""

    def matrix(self, spec: MatrixSpec) -> Matrix:
        # Consecutive parts often lie in one tensor, which is then read once.
        @functools.lru_cache(maxsize=1)
        def read(linear: Linear) -> Projection:
            weight = self._tensors.weight(linear.name, linear.shape)
            if isinstance(weight, Int8Weight) and (spec.exact or not self.backend.formats.int8):
                weight = weight.restored(linear.shape[-1])
            return Projection(
                weight, self._tensors.floats(f"{linear.name}.bias", linear.shape[:1]) if linear.bias else None
            )

        def projection(part: Linear | Part) -> Projection:
            if isinstance(part, Linear):
                return read(part)
            whole = read(part.linear)
            weight = whole.weight[part.rows if part.expert is None else (part.expert, part.rows)]
            bias = None if whole.bias is None else whole.bias[part.rows] * part.has_bias
            if part.columns:
                weight = _columns(weight, part.columns)
            return Projection(weight.T if part.transposed and isinstance(weight, torch.Tensor) else weight, bias)

        return self.backend.matrix(spec.layout, ([projection(part) for part in parts] for parts in spec.stack))

    def _embedding(self, spec: Spec, rows: slice) -> torch.Tensor:
        return self._tensors.floats(f"{spec.embedding.name}.weight", spec.embedding.shape)[rows]


def _columns(weight: torch.Tensor | Int8Weight, columns: slice) -> torch.Tensor | Int8Weight:
    if isinstance(weight, torch.Tensor):
        return weight[:, columns].contiguous()
    groups = weight[:, columns.start // GROUP : -(-columns.stop // GROUP)]
    return dataclasses.replace(groups, values=groups.values.contiguous(), scales=groups.scales.contiguous())


class EngineWeights(Weights):
    """Maps matrices that were packed when the engine was built."""

    def matrix(self, spec: MatrixSpec) -> Matrix:
        names = {role: f"{engine_name(spec)}.{role}" for role in ("weight", "signs", "bias")}
        held = {role: name for role, name in names.items() if role == "weight" or name in self._tensors}
        return Matrix(spec.layout, {role: self._tensors.read(name) for role, name in held.items()})

    def _embedding(self, spec: Spec, rows: slice) -> torch.Tensor:
        return self._tensors.floats(f"{spec.embedding.name}.weight", (rows.stop - rows.start, spec.width))


def engine_name(spec: MatrixSpec) -> str:
    """A matrix is named after its first projection."""
    first = spec.stack[0][0]
    return f"packed.{first.name}" if isinstance(first, Linear) else f"packed.{first.linear.name}.{first.rows.start}"
