"""A gated feed-forward network."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from treadle.backends.interface import Branch
from treadle.backends.operands import Rows
from treadle.distributed.plan import share
from treadle.model.layers.kind import Builder, FeedForward, Shard
from treadle.model.parameters import MatrixSpec, times


@dataclass(frozen=True, kw_only=True)
class Dense(FeedForward):
    gated: MatrixSpec
    down: MatrixSpec
    split_by: Literal["dense_tp_size", "shared_tp_size", "moe_tp_size"] = "dense_tp_size"

    def shard(self, shard: Shard) -> Self:
        if (size := getattr(shard.plan, self.split_by)) == 1:
            return self
        inner, block, down = self.down.inputs, shard.block, self.down
        own = times(share(-(-inner // block), size, shard.rank), block)
        if own.start == own.stop:
            # There are more ranks than blocks. This one still takes part in the sum, and adds zeros.
            own, down = slice(0, block), replace(down, scale=0.0)
        own = slice(own.start, min(own.stop, inner))
        return replace(self, gated=self.gated.rows(own), down=down.columns(own, block, has_bias=not shard.rank % size))

    def build(self, builder: Builder) -> Branch[Rows]:
        backend, parallel = builder.backend, builder.parallel(getattr(builder.plan, self.split_by))
        gated, down = builder.load.matrix(self.gated), builder.load.matrix(self.down)

        def own_slice(x: Rows, residual: Rows | None) -> Rows:
            return backend.linear(backend.linear(x, gated), down, residual)

        return lambda x, residual: parallel.row_parallel(own_slice, x, residual)
