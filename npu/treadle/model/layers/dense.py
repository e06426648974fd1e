"""A feed-forward network, gated or plain."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from treadle.backends.operands import Activation, Rows
from treadle.distributed.plan import share
from treadle.model.layers.kind import Builder, FeedForward, Shard, Update
from treadle.model.parameters import MatrixSpec, times


@dataclass(frozen=True, kw_only=True)
class Dense(FeedForward):
    up: MatrixSpec
    activation: Activation | None = None
    """For an `up` that has no gate of its own."""
    down: MatrixSpec
    gate: MatrixSpec | None = None
    """A projection to one value, whose sigmoid multiplies the whole update."""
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
        return replace(self, up=self.up.rows(own), down=down.columns(own, block, has_bias=not shard.rank % size))

    def build(self, builder: Builder) -> Update:
        backend, load, parallel = builder.backend, builder.load, builder.parallel(getattr(builder.plan, self.split_by))
        up, down, gate = load.matrix(self.up), load.matrix(self.down), self.gate and load.matrix(self.gate)
        backend.require(activate=self.activation, gate_heads=gate)

        def own_slice(x: Rows, residual: Rows | None) -> Rows:
            inner = backend.linear(x, up)
            if self.activation:
                inner = backend.activate(inner, self.activation)
            if gate:
                inner = backend.gate_heads(inner, backend.linear(x, gate))
            return backend.linear(inner, down, residual)

        return lambda forward, x, residual: parallel.row_parallel(own_slice, x, residual)
