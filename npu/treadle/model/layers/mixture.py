"""A mixture of experts: a router, the experts that it chooses among, and perhaps some that every token meets."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from treadle.backends.operands import Choices, Routing, Rows
from treadle.distributed.expert_parallel import ExpertParallel
from treadle.distributed.plan import share
from treadle.model.layers.dense import Dense
from treadle.model.layers.kind import Builder, FeedForward, Forward, RemoteExperts, Shard, Update
from treadle.model.layers.norm import build_norm
from treadle.model.parameters import MatrixSpec, NormSpec, VectorSpec
from treadle_common.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Mixture(FeedForward):
    routing: Routing
    router: MatrixSpec
    experts: Dense
    """Its matrices are stacks."""
    choice_bias: VectorSpec | None = None
    shared: Dense | None = None
    root_scores: bool = False
    """Routes as `route_by_roots` does."""
    token_experts: VectorSpec | None = None
    """For that, in place of `choice_bias`: the experts of each token of the vocabulary."""
    zero_experts: int = 0
    """The router's last outputs stand for experts that return their input."""
    expert_scales: VectorSpec | None = None
    input_norms: tuple[NormSpec, NormSpec] | None = None
    """The router's and the experts', where each has its own."""
    latent: tuple[MatrixSpec, MatrixSpec] | None = None
    """Into the narrower space that the experts work in, and out of it."""

    def expert_weights(self) -> Sequence[tuple[MatrixSpec, float]]:
        read = [(self.experts, min(self.routing.chosen / len(self.experts.down.stack), 1)), (self.shared, 1)]
        return [(matrix, part) for dense, part in read if dense for matrix in (dense.up, dense.down)]

    def parted(self) -> tuple[FeedForward, FeedForward]:
        return RemoteExperts(), self

    def shard(self, shard: Shard) -> Self:
        plan, up, down = shard.plan, self.experts.up, self.experts.down
        if (total := len(down.stack)) % plan.moe_ep_size:
            ranks = plan.module_ranks
            sizes = [size for size in range(1, ranks + 1) if not ranks % size]
            fitting = ", ".join(str(size) for size in sizes if not total % (ranks // size))
            raise UserError(
                f"moe_ep_size {plan.moe_ep_size} ({ranks} ranks over moe_tp_size {plan.moe_tp_size}) "
                f"does not divide the model's {total} experts; set moe_tp_size to {fitting}"
            )
        if self.token_experts and plan.moe_ep_size == 1 and plan.attn_tp_size % plan.moe_tp_size:
            raise UserError(
                "this model routes by token ids, so moe_tp_size must equal attn_tp_size or be below world_size"
            )
        own = share(total, plan.moe_ep_size, shard.rank // plan.moe_tp_size)
        up, down = replace(up, stack=up.stack[own]), replace(down, stack=down.stack[own])
        return replace(
            self,
            experts=replace(self.experts, up=up, down=down, split_by="moe_tp_size").shard(shard),
            shared=self.shared and replace(self.shared, split_by="shared_tp_size").shard(shard),
        )

    def build(self, builder: Builder) -> Update:
        backend, load, plan, activation = builder.backend, builder.load, builder.plan, self.experts.activation
        up, down, route = load.matrix(self.experts.up), load.matrix(self.experts.down), self._router(builder)
        norm = build_norm(builder, self.input_norms and self.input_norms[1])
        latent = [load.matrix(each) for each in self.latent or ()]
        shared, sliced = self.shared and self.shared.build(builder), builder.parallel(plan.moe_tp_size)
        backend.require(*("split_zero_experts", "multiply", "scale") * bool(self.zero_experts), activate=activation)

        def own_experts(x: Rows, choices: Choices[Rows], residual: Rows | None = None) -> Rows:
            return backend.experts(x, choices, up, down, residual, activation)

        experts: Callable[[Rows, Choices[Rows], Rows | None], Rows] = own_experts
        if plan.moe_ep_size > 1:
            world, replica = builder.groups[plan.module_ranks], builder.groups.get(plan.replica_size)
            spread = ExpertParallel(world, replica, plan, backend, self.experts.up.inputs)
            held, chosen = down.layout.count, self.routing.chosen
            most_here = chosen if self.zero_experts or self.token_experts else min(chosen, held)  # Those may repeat.
            experts = functools.partial(spread.run, own_experts, held, chosen, most_here)

        def mix(forward: Forward, x: Rows, residual: Rows | None) -> Rows:
            choices = route(forward, x)
            if self.zero_experts:
                choices, weight = backend.split_zero_experts(choices, self.router.outputs - self.zero_experts)
                slices = 1 if plan.moe_ep_size > 1 else plan.moe_tp_size  # Each adds its share.
                residual = backend.scale(backend.multiply(x, weight), 1 / slices, residual)
            if latent:
                return backend.linear(experts(backend.linear(norm(x), latent[0]), choices, None), latent[1], residual)
            return experts(norm(x), choices, residual)

        def update(forward: Forward, x: Rows, residual: Rows | None) -> Rows:
            own = functools.partial(mix, forward)
            routed = own if plan.moe_ep_size > 1 else functools.partial(sliced.row_parallel, own)
            if shared:
                return backend.branches(x, routed, functools.partial(shared, forward), residual)
            return routed(x, residual)

        return update

    def _router(self, builder: Builder) -> Callable[[Forward, Rows], Choices[Rows]]:
        backend, load = builder.backend, builder.load
        norm, router = build_norm(builder, self.input_norms and self.input_norms[0]), load.matrix(self.router)
        vectors = self.token_experts or self.choice_bias, self.expert_scales
        table, scales = (load.vector(each) if each else None for each in vectors)
        backend.require(route_by_roots=self.root_scores, scale_choices=self.expert_scales)
        if self.token_experts and table is not None and not 0 <= table.min() <= table.max() < self.router.outputs:
            raise UserError(f"{self.token_experts.name} names an expert that the model does not have")

        def route(forward: Forward, x: Rows) -> Choices[Rows]:
            logits = backend.linear(norm(x), router)
            if self.root_scores:
                assert table is not None
                token_ids = backend.token_ids(forward.batch) if self.token_experts else None
                return backend.route_by_roots(logits, self.routing, table, token_ids)
            choices = backend.route(logits, self.routing, table)
            return choices if scales is None else backend.scale_choices(choices, scales)

        return route
