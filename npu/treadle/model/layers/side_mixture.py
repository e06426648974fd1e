"""A mixture of experts beside a dense network, in the two ways that are not a shared expert."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from treadle.backends.operands import Rows
from treadle.model.layers.dense import Dense
from treadle.model.layers.kind import Builder, FeedForward, Forward, Shard, Update
from treadle.model.parameters import MatrixSpec, NormSpec

_CARRIED = "shortcut"


@dataclass(frozen=True, kw_only=True)
class _Beside(FeedForward):
    dense: Dense
    mixture: FeedForward

    def expert_weights(self) -> Sequence[tuple[MatrixSpec, float]]:
        return self.mixture.expert_weights()

    def parted(self) -> tuple[FeedForward, FeedForward]:
        here, there = self.mixture.parted()
        return replace(self, mixture=here), there

    def shard(self, shard: Shard) -> Self:
        return replace(self, dense=self.dense.shard(shard), mixture=self.mixture.shard(shard))


@dataclass(frozen=True, kw_only=True)
class NormedSum(_Beside):
    """Gemma 4's. Each side norms its own input, and its own result."""

    dense_norms: tuple[NormSpec, NormSpec]
    mixture_output_norm: NormSpec

    def build(self, builder: Builder) -> Update:
        backend, dense, mixture = builder.backend, self.dense.build(builder), self.mixture.build(builder)
        before, after, after_mixture = map(builder.load.norm, (*self.dense_norms, self.mixture_output_norm))

        def update(forward: Forward, x: Rows, residual: Rows | None) -> Rows:
            plain, mixed = dense(forward, backend.rms_norm(x, before), None), mixture(forward, x, None)
            return backend.rms_norm(mixed, after_mixture, backend.rms_norm(plain, after, residual))

        return update


@dataclass(frozen=True, kw_only=True)
class ShortcutStart(_Beside):
    """LongCat's. The experts' result skips ahead, to the `ShortcutEnd` of the next layer."""

    def lends(self) -> str:
        return _CARRIED

    def build(self, builder: Builder) -> Update:
        dense, mixture = self.dense.build(builder), self.mixture.build(builder)

        def update(forward: Forward, x: Rows, residual: Rows | None) -> Rows:
            forward.carried[_CARRIED] = mixture(forward, x, None)
            return dense(forward, x, residual)

        return update


@dataclass(frozen=True, kw_only=True)
class ShortcutEnd(FeedForward):
    dense: Dense

    def borrows(self) -> str:
        return _CARRIED

    def shard(self, shard: Shard) -> Self:
        return replace(self, dense=self.dense.shard(shard))

    def build(self, builder: Builder) -> Update:
        backend, dense = builder.backend, self.dense.build(builder)
        backend.require("scale")
        return lambda forward, x, onto: backend.scale(forward.carried.pop(_CARRIED), 1.0, dense(forward, x, onto))
