"""From a parameter's spec to tensors that a backend can use."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.backends.interface import AnyBackend
from treadle.backends.operands import Matrix, Norm, Projection, Table
from treadle.model.adapters import low_rank
from treadle.model.parameters import Linear, MatrixSpec, NormSpec, Part, VectorSpec
from treadle.weights.formats import Format, Int8Weight, Scheme
from treadle.weights.lora import Adapter
from treadle.weights.tensors import Tensors


class Loader:
    """Reads a checkpoint, and has the backend pack each matrix."""

    def __init__(self, tensors: Tensors, backend: AnyBackend, scheme: Scheme) -> None:
        self.backend, self.scheme, self._tensors = backend, scheme, tensors
        self.adapters: Sequence[Adapter] = ()
        self._shared: dict[Linear, Matrix] = {}
        self._warn_once = functools.cache(logging.getLogger("treadle").warning)

    def matrix(self, spec: MatrixSpec) -> Matrix:
        matrix, update = self._base(spec), low_rank(spec, self.adapters)
        return self.backend.adapted(matrix, update) if update else matrix

    def _base(self, spec: MatrixSpec) -> Matrix:
        if spec.role not in ("head", "embedding") or not isinstance(spec.first, Linear):
            return self._matrix(spec)
        # A tied head and its quantised embedding are one matrix.
        if spec.first not in self._shared:
            self._shared[spec.first] = self._matrix(spec)
        return dataclasses.replace(self._shared[spec.first], layout=spec.layout(self.scheme))

    def vector(self, spec: VectorSpec) -> Tensor:
        return self.backend.vector(self._vector(spec))

    def norm(self, spec: NormSpec, groups: int = 0) -> Norm:
        """With `groups`, the weight is cut into that many, for `norm_groups`."""
        weight = (self._vector(spec).float() + spec.offset) * spec.scale
        return Norm(self.backend.vector(weight.view(groups, -1) if groups else weight), spec.eps)

    def table(self, spec: MatrixSpec) -> Table:
        if self.backend.embeds_from_head and isinstance(spec.first, Linear) and spec.first in self._shared:
            return self._shared[spec.first]
        if table_format(spec, self.scheme):
            return self.matrix(spec)
        table, dtype = self._embedding(spec.first), self.backend.dtype
        return self.backend.table(table if dtype == torch.float32 else table.to(dtype))

    def _matrix(self, spec: MatrixSpec) -> Matrix:
        layout, formats = spec.layout(self.scheme), spec.kept_formats()
        if len(set(formats)) > 1 and not layout.exact:
            runs = itertools.groupby(spec.stack[0], lambda part: part.linear.kept and part.linear.kept.format)
            return Matrix(
                layout, {}, sections=tuple(self._matrix(dataclasses.replace(spec, stack=[[*run]])) for _, run in runs)
            )

        # Consecutive parts often lie in one tensor, which is then read once.
        @functools.lru_cache(maxsize=1)
        def read(linear: Linear) -> Projection:
            weight = self._tensors.weight(linear.name, linear.shape)
            if linear.kept and layout.format is Int8Weight:
                self._warn_once(f"some {linear.kept.name} weights load as int8, since no kernel takes them as they are")
            if not isinstance(weight, Tensor) and type(weight) is not layout.format:
                weight = weight.restored(linear.shape[-1])
            return Projection(
                weight, self._tensors.floats(f"{linear.name}.bias", linear.shape[:1]) if linear.bias else None
            )

        def projection(part: Linear | Part) -> Projection:
            if isinstance(part, Linear):
                return read(part)
            whole = read(part.linear)
            weight = whole.weight[part.rows if part.expert is None else (part.expert, part.rows)]
            if part.columns:
                weight = (
                    weight[:, part.columns].contiguous() if isinstance(weight, Tensor) else weight.columns(part.columns)
                )
            bias = None if whole.bias is None else whole.bias[part.rows] * part.has_bias
            return Projection(weight.T if part.transposed and isinstance(weight, Tensor) else weight, bias)

        return self.backend.matrix(layout, ([projection(part) for part in parts] for parts in spec.stack))

    def _vector(self, spec: VectorSpec) -> Tensor:
        whole = self._tensors.floats(spec.name, spec.shape)
        return torch.cat([whole[span] for span in spec.spans]) if spec.spans else whole

    def _embedding(self, part: Linear | Part) -> Tensor:
        name, shape, rows = part.linear.name, part.linear.shape, part.rows if isinstance(part, Part) else slice(None)
        # An int8 checkpoint has a tied head's numbers beside the floats.
        weight = (
            self._tensors.floats(f"{name}.weight", shape)
            if f"{name}.weight" in self._tensors
            else self._tensors.weight(name, shape)
        )[rows]
        return weight if isinstance(weight, Tensor) else weight.restored(shape[1])


class PackedLoader(Loader):
    """Maps what `build` sliced and packed."""

    def _matrix(self, spec: MatrixSpec) -> Matrix:
        names = {role: f"{packed_name(spec)}.{role}" for role in ("weight", "signs", "bias")}
        held = {role: name for role, name in names.items() if role == "weight" or name in self._tensors}
        tensors = {role: self._tensors.read(name) for role, name in held.items()}
        return self.backend.adopt(Matrix(spec.layout(self.scheme), tensors))

    def _vector(self, spec: VectorSpec) -> Tensor:
        return self._tensors.floats(spec.name, (spec.length, *spec.shape[1:]))

    def _embedding(self, part: Linear | Part) -> Tensor:
        return self._tensors.floats(f"{part.linear.name}.weight", part.shape)


def table_format(spec: MatrixSpec, scheme: Scheme) -> Format | None:
    """A rank looks its slice of an embedding up in plain torch, which needs floats."""
    return spec.format(scheme) if isinstance(spec.first, Linear) else None


def packed_name(spec: MatrixSpec) -> str:
    """A matrix is named after its first projection."""
    first = spec.first
    return f"packed.{first.name}" if isinstance(first, Linear) else f"packed.{first.linear.name}.{first.rows.start}"
