"""Kimi's delta attention: Gated DeltaNet with a decay for each column of a head's state, and gates of low rank."""

from dataclasses import dataclass, replace
from typing import Self

from treadle.backends.operands import Decay, Rows, SlotSpec
from treadle.model.layers.convolution import Convolution
from treadle.model.layers.kind import Builder, Forward, Mixer, Shard, Transform
from treadle.model.parameters import MatrixSpec, NormSpec, VectorSpec, times


@dataclass(frozen=True, kw_only=True)
class KimiDelta(Mixer):
    heads: range
    """Those that this rank has."""
    dim: int
    qkv: MatrixSpec
    convolution: Convolution
    strengths: MatrixSpec
    decays: tuple[MatrixSpec, MatrixSpec]
    log_decay: VectorSpec
    """`[1, 1, heads, 1]`, which every rank holds whole."""
    decay_bias: VectorSpec
    norm: NormSpec
    output_gates: tuple[MatrixSpec, MatrixSpec]

    def state(self) -> tuple[SlotSpec, SlotSpec]:
        return self.convolution.state(), SlotSpec((len(self.heads), self.dim, self.dim))

    def shard(self, shard: Shard) -> Self:
        own = shard.heads(len(self.heads), "linear heads")
        channels = times(own, self.dim)
        return replace(
            self,
            heads=self.heads[own],
            qkv=self.qkv.rows(channels),
            convolution=self.convolution.take(channels),
            strengths=self.strengths.rows(own),
            decays=(self.decays[0], self.decays[1].rows(channels)),
            decay_bias=replace(self.decay_bias, spans=[channels]),
            output_gates=(self.output_gates[0], self.output_gates[1].rows(channels)),
            output=shard.output(self.output, len(self.heads)),
        )

    def build(self, builder: Builder) -> Transform:
        backend, load = builder.backend, builder.load
        backend.require("channel_delta_rule", "gate")
        qkv, strengths, norm = load.matrix(self.qkv), load.matrix(self.strengths), load.norm(self.norm)
        decays, gates = ([load.matrix(each) for each in pair] for pair in (self.decays, self.output_gates))
        rate = -load.vector(self.log_decay).flatten()[self.heads.start : self.heads.stop].exp()
        decay = Decay(backend.vector(rate), load.vector(self.decay_bias))
        convolve, matrices = self.convolution.build(builder), backend.cache(self.state()[1])

        def mix(forward: Forward, x: Rows) -> Rows:
            convolved = convolve(forward, backend.linear(x, qkv))
            inputs = backend.linear(x, strengths), backend.linear(backend.linear(x, decays[0]), decays[1])
            recalled = backend.channel_delta_rule(forward.batch, convolved, *inputs, decay, matrices)
            return backend.gate(recalled, backend.linear(backend.linear(x, gates[0]), gates[1]), "sigmoid", norm)

        return mix
