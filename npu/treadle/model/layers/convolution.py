"""A short causal convolution of each channel: a part of the recurrent kinds, and LFM2's whole mixer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from treadle.backends.operands import CacheSpec, Rows, SlotSpec
from treadle.model.layers.kind import Builder, Declared, Forward, Mixer, Shard, Transform
from treadle.model.parameters import MatrixSpec, VectorSpec


@dataclass(frozen=True, kw_only=True)
class Convolution(Declared):
    taps: Sequence[VectorSpec]
    """Each `[channels, 1, taps]`, for one run of channels after another."""
    bias: VectorSpec | None = None
    silu: bool = True

    @classmethod
    def named(cls, names: Sequence[str], channels: int, taps: int, bias: bool = False, silu: bool = True) -> Self:
        """Only a single one may have a bias."""
        weights = [VectorSpec(f"{name}.weight", (channels, 1, taps)) for name in names]
        return cls(taps=weights, bias=VectorSpec(f"{names[0]}.bias", (channels,)) if bias else None, silu=silu)

    def state(self) -> SlotSpec:
        """The inputs before a token."""
        return SlotSpec((self.taps[0].shape[2] - 1, sum(each.length for each in self.taps)))

    def take(self, *spans: slice) -> Self:
        """Those channels of each run."""
        taps = [replace(each, spans=spans) for each in self.taps]
        return replace(self, taps=taps, bias=self.bias and replace(self.bias, spans=spans))

    def build(self, builder: Builder) -> Transform:
        backend, load = builder.backend, builder.load
        backend.require("convolve")
        taps = backend.vector(torch.cat([load.vector(each) for each in self.taps])[:, 0].T)
        bias, cache = load.vector(self.bias) if self.bias else None, backend.cache(self.state())
        return lambda forward, x: backend.convolve(forward.batch, x, taps, cache, bias, self.silu)


@dataclass(frozen=True, kw_only=True)
class GatedConvolution(Mixer):
    projections: MatrixSpec
    """Three: the gates of the convolution's input, those of its output, and the input."""
    convolution: Convolution

    def state(self) -> Sequence[CacheSpec]:
        return [self.convolution.state()]

    def shard(self, shard: Shard) -> Self:
        own = shard.heads(channels := self.output.inputs, "convolution channels")
        output = shard.output(self.output, channels)
        return replace(
            self, projections=self.projections.rows(own), convolution=self.convolution.take(own), output=output
        )

    def build(self, builder: Builder) -> Transform:
        backend, channels = builder.backend, self.projections.outputs // 3
        backend.require("columns", "multiply")
        projections, convolve = builder.load.matrix(self.projections), self.convolution.build(builder)

        def mix(forward: Forward, x: Rows) -> Rows:
            projected = backend.linear(x, projections)
            before, after, inputs = (backend.columns(projected, i * channels, channels) for i in range(3))
            return backend.multiply(convolve(forward, backend.multiply(inputs, before)), after)

        return mix
