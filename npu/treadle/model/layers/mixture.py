"""A mixture of experts: a router, the experts that it chooses among, and perhaps some that every token meets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from treadle.backends.interface import Branch
from treadle.backends.operands import Choices, Routing, Rows
from treadle.distributed.expert_parallel import ExpertParallel
from treadle.distributed.plan import share
from treadle.model.layers.dense import Dense
from treadle.model.layers.kind import Builder, FeedForward, Shard
from treadle.model.parameters import MatrixSpec, VectorSpec
from treadle_common.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Mixture(FeedForward):
    routing: Routing
    router: MatrixSpec
    experts: Dense
    """Its matrices are stacks."""
    choice_bias: VectorSpec | None = None
    shared: Dense | None = None

    def expert_weights(self) -> Sequence[tuple[MatrixSpec, float]]:
        read = [(self.experts, min(self.routing.chosen / len(self.experts.down.stack), 1)), (self.shared, 1)]
        return [(matrix, part) for dense, part in read if dense for matrix in (dense.gated, dense.down)]

    def shard(self, shard: Shard) -> Self:
        plan, gated, down = shard.plan, self.experts.gated, self.experts.down
        if (total := len(down.stack)) % plan.moe_ep_size:
            sizes = [size for size in range(1, plan.world_size + 1) if not plan.world_size % size]
            fitting = ", ".join(str(size) for size in sizes if not total % (plan.world_size // size))
            raise UserError(
                f"moe_ep_size {plan.moe_ep_size} (world_size {plan.world_size} over moe_tp_size {plan.moe_tp_size}) "
                f"does not divide the model's {total} experts; set moe_tp_size to {fitting}"
            )
        own = share(total, plan.moe_ep_size, shard.rank // plan.moe_tp_size)
        gated, down = replace(gated, stack=gated.stack[own]), replace(down, stack=down.stack[own])
        return replace(
            self,
            experts=Dense(gated=gated, down=down, split_by="moe_tp_size").shard(shard),
            shared=self.shared and replace(self.shared, split_by="shared_tp_size").shard(shard),
        )

    def build(self, builder: Builder) -> Branch[Rows]:
        backend, load, plan, routing = builder.backend, builder.load, builder.plan, self.routing
        router, bias = load.matrix(self.router), load.vector(self.choice_bias) if self.choice_bias else None
        gated, down = load.matrix(self.experts.gated), load.matrix(self.experts.down)
        shared, sliced, spread = self.shared and self.shared.build(builder), builder.parallel(plan.moe_tp_size), None
        if plan.moe_ep_size > 1:
            world, replica = builder.groups[plan.world_size], builder.groups.get(plan.attn_tp_size)
            spread = ExpertParallel(world, replica, plan, backend, builder.width)

        def route(x: Rows) -> Choices[Rows]:
            return backend.route(backend.linear(x, router), routing, bias)

        def experts(x: Rows, choices: Choices[Rows], residual: Rows | None = None) -> Rows:
            return backend.experts(x, choices, gated, down, residual)

        def routed(x: Rows, residual: Rows | None) -> Rows:
            if spread:
                return spread.run(experts, down.layout.count, routing.chosen, x, route(x), residual)
            return sliced.row_parallel(lambda x, onto: experts(x, route(x), onto), x, residual)

        return (lambda x, residual: backend.branches(x, routed, shared, residual)) if shared else routed
