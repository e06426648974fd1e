"""Gemma 4's second embedding, which has a narrow vector for each token in each layer, and the end of each layer."""

from dataclasses import dataclass

from treadle.backends.operands import Activation, Norm, Rows
from treadle.model.layers.kind import Builder, Declared, Forward, Stage, Transform
from treadle.model.parameters import MatrixSpec, NormSpec, VectorSpec

_CARRIED = "per-layer inputs"


@dataclass(frozen=True, kw_only=True)
class PerLayerInputs(Stage):
    """Mixes each token's row of `table` in equal parts with a projection of its embedding."""

    table: MatrixSpec
    projection: MatrixSpec
    norm: NormSpec
    """For each layer's part of the projection."""

    def build(self, builder: Builder) -> Transform:
        backend, load, (size,) = builder.backend, builder.load, self.norm.shape
        backend.require("norm_groups", "scale")
        table, projection, one = load.table(self.table), load.matrix(self.projection), load.norm(self.norm)
        norm = Norm(backend.vector(one.weight.expand(self.table.inputs // size, size) * 0.5**0.5), one.eps)

        def embed(forward: Forward, hidden: Rows) -> Rows:
            projected = backend.norm_groups(backend.linear(hidden, projection), norm)
            forward.carried[_CARRIED] = backend.scale(backend.embed(forward.batch, table), (size / 2) ** 0.5, projected)
            return hidden

        return embed


@dataclass(frozen=True, kw_only=True)
class OwnInput(Declared):
    """Gates one layer's vector by the hidden state, and adds its normed projection to that."""

    index: int
    gate: MatrixSpec
    projection: MatrixSpec
    norm: NormSpec

    def build(self, builder: Builder) -> Transform:
        backend, load, size = builder.backend, builder.load, self.projection.inputs
        backend.require("activate", "columns", "multiply")
        gate, projection, norm = load.matrix(self.gate), load.matrix(self.projection), load.norm(self.norm)

        def add(forward: Forward, hidden: Rows) -> Rows:
            gates = backend.activate(backend.linear(hidden, gate), Activation("gelu_tanh"))
            own = backend.columns(forward.carried[_CARRIED], self.index * size, size)
            return backend.rms_norm(backend.linear(backend.multiply(gates, own), projection), norm, residual=hidden)

        return add


@dataclass(frozen=True, kw_only=True)
class LayerEnd(Stage):
    """Takes in the layer's own input, if the model has such, and then scales the whole hidden state."""

    own_input: OwnInput | None
    scale: VectorSpec

    def borrows(self) -> str | None:
        return _CARRIED if self.own_input else None

    def build(self, builder: Builder) -> Transform:
        backend, scale = builder.backend, float(builder.load.vector(self.scale))
        backend.require("scale")
        add = self.own_input and self.own_input.build(builder)
        return lambda forward, hidden: backend.scale(add(forward, hidden) if add else hidden, scale)
