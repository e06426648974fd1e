"""Hyper-connections: the hidden state is several streams, which each block reads and writes by learned mixes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from treadle.backends.operands import Norm, Rows, Streams
from treadle.model.layers.kind import Builder, Declared, Stage, Transform
from treadle.model.parameters import MatrixSpec, VectorSpec


@dataclass(frozen=True, kw_only=True)
class HyperConnection(Declared):
    count: int
    projection: MatrixSpec
    """From all the streams, normed together, to their mixes."""
    scales: VectorSpec
    """One for each kind of mix."""
    biases: VectorSpec
    norm_eps: float
    eps: float
    iterations: int

    def build(self, builder: Builder) -> tuple[Callable[[Rows], Rows], Streams]:
        """What makes a token's mixes, and what the two operators take."""
        backend, load, count = builder.backend, builder.load, self.count
        backend.require("read_streams", "write_streams")
        projection, sizes = load.matrix(self.projection), (count, count, count * count)
        norm = Norm(backend.vector(torch.ones(self.projection.inputs, device="cpu")), self.norm_eps)
        scales = torch.cat([each.expand(size) for each, size in zip(load.vector(self.scales), sizes, strict=False)])
        streams = Streams(count, backend.vector(scales), load.vector(self.biases), self.eps, self.iterations)
        return lambda hidden: backend.linear(backend.rms_norm(hidden, norm), projection), streams


@dataclass(frozen=True, kw_only=True)
class SplitStreams(Stage):
    count: int

    def build(self, builder: Builder) -> Transform:
        backend, width = builder.backend, self.count * builder.width
        backend.require("columns")
        return lambda forward, hidden: backend.columns(hidden, 0, width)


@dataclass(frozen=True, kw_only=True)
class JoinStreams(Stage):
    connection: HyperConnection
    """It has only the mixes to read by."""

    def build(self, builder: Builder) -> Transform:
        backend, (mixes, streams) = builder.backend, self.connection.build(builder)
        return lambda forward, hidden: backend.read_streams(hidden, mixes(hidden), streams)
