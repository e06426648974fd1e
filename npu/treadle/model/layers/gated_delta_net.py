"""Gated DeltaNet (Yang, Kautz and Hatamizadeh): a short convolution, then a recurrence with a matrix for each head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from treadle.backends.operands import Angles, Batch, Decay, Rows, SlotSpec
from treadle.model.layers.kind import Builder, Mix, Mixer, Shard
from treadle.model.parameters import MatrixSpec, NormSpec, VectorSpec, times


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Mixer):
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    qkv: MatrixSpec
    convolution: VectorSpec
    """`[channels, 1, taps]`, with a channel for each output of `qkv`."""
    update_gates: MatrixSpec
    """Two projections to the value heads: the update's strength, and the decay's input."""
    log_decay: VectorSpec
    decay_bias: VectorSpec
    norm: NormSpec
    output_gates: MatrixSpec

    def state(self) -> tuple[SlotSpec, SlotSpec]:
        channels = 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
        inputs = SlotSpec((self.convolution.shape[2] - 1, channels))
        return inputs, SlotSpec((self.value_heads, self.value_dim, self.key_dim))

    def shard(self, shard: Shard) -> Self:
        keys, values = shard.heads(self.key_heads, "linear key heads"), shard.heads(self.value_heads)
        width = self.key_heads * self.key_dim
        spans = times(keys, self.key_dim), times(keys, self.key_dim, width), times(values, self.value_dim, 2 * width)
        return replace(
            self,
            key_heads=keys.stop - keys.start,
            value_heads=values.stop - values.start,
            qkv=replace(self.qkv, stack=[[self.qkv.first.part(span) for span in spans]]),
            convolution=replace(self.convolution, spans=spans),
            update_gates=self.update_gates.rows(values),
            log_decay=replace(self.log_decay, spans=[values]),
            decay_bias=replace(self.decay_bias, spans=[values]),
            output_gates=self.output_gates.rows(times(values, self.value_dim)),
            output=shard.output(self.output, self.value_heads),
        )

    def build(self, builder: Builder) -> Mix:
        backend, load = builder.backend, builder.load
        backend.require("convolve", "delta_rule", "gate")
        qkv, update_gates, output_gates = map(load.matrix, (self.qkv, self.update_gates, self.output_gates))
        taps, norm = backend.vector(load.vector(self.convolution)[:, 0].T), load.norm(self.norm)
        decay = Decay(backend.vector(-load.vector(self.log_decay).exp()), load.vector(self.decay_bias))
        inputs, matrices = map(backend.cache, self.state())

        def mix(batch: Batch, x: Rows, angles: Sequence[Angles[Rows]]) -> Rows:
            convolved = backend.convolve(batch, backend.linear(x, qkv), taps, inputs)
            recalled = backend.delta_rule(batch, convolved, backend.linear(x, update_gates), decay, matrices)
            return backend.gate(recalled, backend.linear(x, output_gates), "silu", norm)

        return mix
