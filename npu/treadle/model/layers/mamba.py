"""Mamba-2 (Dao and Gu): a short convolution, then a state space recurrence with a matrix for each head."""

from dataclasses import dataclass, replace
from typing import Self

from treadle.backends.operands import Decay, Rows, Scan, SlotSpec
from treadle.model.layers.convolution import Convolution
from treadle.model.layers.kind import Builder, Forward, Mixer, Shard, Transform
from treadle.model.parameters import MatrixSpec, NormSpec, VectorSpec, times


@dataclass(frozen=True, kw_only=True)
class Mamba(Mixer):
    heads: int
    dim: int
    groups: int
    """Of heads, which share B and C, and are normed together."""
    state_size: int
    output_gates: MatrixSpec
    xbc: MatrixSpec
    time_steps: MatrixSpec
    time_step_limits: tuple[float, float]
    convolution: Convolution
    log_decay: VectorSpec
    decay_bias: VectorSpec
    skip: VectorSpec
    norm: NormSpec

    def state(self) -> tuple[SlotSpec, SlotSpec]:
        return self.convolution.state(), SlotSpec((self.heads, self.dim, self.state_size))

    def shard(self, shard: Shard) -> Self:
        groups, heads = shard.heads(self.groups, "Mamba groups"), shard.heads(self.heads)
        x, inner, size = times(heads, self.dim), self.heads * self.dim, self.state_size
        spans = x, times(groups, size, inner), times(groups, size, inner + self.groups * size)
        return replace(
            self,
            heads=heads.stop - heads.start,
            groups=groups.stop - groups.start,
            output_gates=self.output_gates.take(x),
            xbc=self.xbc.take(*spans),
            time_steps=self.time_steps.take(heads),
            convolution=self.convolution.take(*spans),
            log_decay=replace(self.log_decay, spans=[heads]),
            decay_bias=replace(self.decay_bias, spans=[heads]),
            skip=replace(self.skip, spans=[heads]),
            norm=replace(self.norm, spans=[x]),
            output=shard.output(self.output, self.heads),
        )

    def build(self, builder: Builder) -> Transform:
        backend, load = builder.backend, builder.load
        backend.require("selective_scan", "gate", "norm_groups")
        gates, xbc, time_steps = map(load.matrix, (self.output_gates, self.xbc, self.time_steps))
        decay = Decay(backend.vector(-load.vector(self.log_decay).exp()), load.vector(self.decay_bias))
        scan, norm = Scan(decay, load.vector(self.skip), self.time_step_limits), load.norm(self.norm, self.groups)
        convolve, matrices = self.convolution.build(builder), backend.cache(self.state()[1])

        def mix(forward: Forward, x: Rows) -> Rows:
            convolved = convolve(forward, backend.linear(x, xbc))
            scanned = backend.selective_scan(forward.batch, convolved, backend.linear(x, time_steps), scan, matrices)
            return backend.norm_groups(backend.gate(scanned, backend.linear(x, gates), "silu"), norm)

        return mix
