"""Gated DeltaNet (Yang, Kautz and Hatamizadeh): a short convolution, then a recurrence with a matrix for each head."""

from dataclasses import dataclass, replace
from typing import Self

from treadle.backends.operands import Decay, Rows, SlotSpec
from treadle.model.layers.convolution import Convolution
from treadle.model.layers.kind import Builder, Forward, Mixer, Shard, Transform
from treadle.model.parameters import MatrixSpec, NormSpec, VectorSpec, times


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Mixer):
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    qkv: MatrixSpec
    convolution: Convolution
    update_gates: MatrixSpec
    """Each value head's strength of update, and then each one's input to the decay."""
    log_decay: VectorSpec
    decay_bias: VectorSpec
    norm: NormSpec
    output_gates: MatrixSpec

    def state(self) -> tuple[SlotSpec, SlotSpec]:
        return self.convolution.state(), SlotSpec((self.value_heads, self.value_dim, self.key_dim))

    def shard(self, shard: Shard) -> Self:
        keys, values = shard.heads(self.key_heads, "linear key heads"), shard.heads(self.value_heads)
        width = self.key_heads * self.key_dim
        spans = times(keys, self.key_dim), times(keys, self.key_dim, width), times(values, self.value_dim, 2 * width)
        return replace(
            self,
            key_heads=keys.stop - keys.start,
            value_heads=values.stop - values.start,
            qkv=self.qkv.take(*spans),
            convolution=self.convolution.take(*spans),
            update_gates=self.update_gates.take(values, times(values, 1, self.value_heads)),
            log_decay=replace(self.log_decay, spans=[values]),
            decay_bias=replace(self.decay_bias, spans=[values]),
            output_gates=self.output_gates.take(times(values, self.value_dim)),
            output=shard.output(self.output, self.value_heads),
        )

    def build(self, builder: Builder) -> Transform:
        backend, load = builder.backend, builder.load
        backend.require("delta_rule", "gate")
        qkv, update_gates, output_gates = map(load.matrix, (self.qkv, self.update_gates, self.output_gates))
        convolve, norm = self.convolution.build(builder), load.norm(self.norm)
        decay = Decay(backend.vector(-load.vector(self.log_decay).exp()), load.vector(self.decay_bias))
        matrices = backend.cache(self.state()[1])

        def mix(forward: Forward, x: Rows) -> Rows:
            convolved = convolve(forward, backend.linear(x, qkv))
            recalled = backend.delta_rule(forward.batch, convolved, backend.linear(x, update_gates), decay, matrices)
            return backend.gate(recalled, backend.linear(x, output_gates), "silu", norm)

        return mix
