"""What the ranks that share a module do round it. On one rank, each method comes down to its plain operator.

Between modules, every rank of a replica holds all of that replica's rows. A team may reach into several replicas,
and then works on the rows of them all.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.backends.interface import Backend, Batch, Choices, Room, Rows
from treadle.parallel.group import Group, add_in_order
from treadle.parallel.plan import Plan, share

Module = Callable[[Rows, Rows | None], Rows]
"""From rows, and a residual or None, to rows."""


class Team:
    """The ranks that each hold a slice of one module."""

    def __init__(self, group: Group | None, plan: Plan, backend: Backend, width: int, dtype: torch.dtype) -> None:
        self._backend, self._width, self._dtype = backend, width, dtype
        self._group = group
        self._replicas = [member // plan.attn_tp_size for member in group.members] if group else [0]
        self._spans = len(set(self._replicas)) > 1

    def add_up(self, module: Module, x: Rows, residual: Rows | None) -> Rows:
        """Runs a module whose slices each give a part of the sum."""
        if not self._group:
            return module(x, residual)
        x, counts = self._gather(x, self._width, torch.float32)
        return self._sum(module(x, None), counts, residual)

    def embed(self, batch: Batch, table: Tensor, own: slice | None, scale: float) -> Rows:
        """`table` has the rows `own` of the vocabulary."""
        if own is None:
            return self._backend.embed(batch, table, scale)

        def look_up(ids: Tensor) -> Sequence[Tensor]:
            rows = ids.long() - own.start
            found = table[rows[:, 0].clamp(0, len(table) - 1)].to(self._dtype) * scale
            return [torch.where((rows >= 0) & (rows < len(table)), found, 0)]

        ids, counts = self._gather(self._backend.token_ids(batch), 1, torch.int32)
        (partial,) = self._backend.apply(look_up, [ids], [self._gathered(self._width)])
        return self._sum(partial, counts, None)

    def side_by_side(self, module: Callable[[Rows], Rows], x: Rows, outputs: int) -> Rows:
        """Runs a module whose slices each give their share of `outputs` columns."""
        if not (group := self._group):
            return module(x)
        shares = (share(outputs, group.size, index) for index in range(group.size))
        widths = [each.stop - each.start for each in shares]

        def join(columns: Tensor, counts: Tensor | None = None) -> Sequence[Tensor]:
            sent = self._by_member(columns, counts)
            rows = len(sent[group.index])
            parts = group.trade(sent, [rows * width for width in widths])
            return [torch.cat([part.view(rows, width) for part, width in zip(parts, widths, strict=True)], dim=1)]

        x, counts = self._gather(x, self._width, torch.float32)
        return self._backend.apply(join, [module(x), *counts], [Room(self._backend.limits.tokens, outputs)])[0]

    def _gather(self, x: Rows, width: int, dtype: torch.dtype) -> tuple[Rows, Sequence[Rows]]:
        """Every replica's rows in turn and, if there are several, how many each member has."""
        if not (group := self._group) or not self._spans:
            return x, []
        speaks = [index == self._replicas.index(replica) for index, replica in enumerate(self._replicas)]

        def gather(rows: Tensor) -> Sequence[Tensor]:
            count = torch.tensor([len(rows)], dtype=torch.int32, device=rows.device)
            counts = torch.stack(list(group.trade([count] * group.size, [1] * group.size)))
            sizes = [each * width * speak for (each,), speak in zip(counts.tolist(), speaks, strict=True)]
            parts = group.trade([rows if speaks[group.index] else rows[:0]] * group.size, sizes)
            return torch.cat(list(parts)).view(-1, width), counts

        rows, counts = self._backend.apply(
            gather, [x], [self._gathered(width, dtype), Room(group.size, 1, torch.int32)]
        )
        return rows, [counts]

    def _sum(self, partial: Rows, counts: Sequence[Rows], residual: Rows | None) -> Rows:
        group = self._group
        assert group is not None

        def add(partial: Tensor, *others: Tensor) -> Sequence[Tensor]:
            if self._spans:
                sent = self._by_member(partial, others[0])
                own = sent[group.index]
                total = add_in_order(group.trade(sent, [own.numel()] * group.size)).view(own.shape)
            else:
                total = group.total(partial)
            return [total if residual_is_none else total + others[-1]]

        residual_is_none = residual is None  # The function must not keep the rows, whose memory is lent out again.
        inputs = [partial, *counts, *([] if residual is None else [residual])]
        return self._backend.apply(add, inputs, [Room(self._backend.limits.tokens, self._width)])[0]

    def _by_member(self, rows: Tensor, counts: Tensor | None) -> list[Tensor]:
        """Of gathered rows, those of each member's replica."""
        if counts is None:
            return [rows] * len(self._replicas)
        count_of = dict(zip(self._replicas, counts[:, 0].tolist(), strict=True))
        rows_of = dict(zip(count_of, rows.split(list(count_of.values())), strict=True))
        return [rows_of[replica] for replica in self._replicas]

    def _gathered(self, width: int, dtype: torch.dtype = torch.float32) -> Room:
        return Room(len(set(self._replicas)) * self._backend.limits.tokens, width, dtype)


class Dispatcher:
    """Expert parallelism: each (token, expert) pair travels to the ranks that hold the expert, and back.

    The ranks of a replica each send their share of its tokens.
    """

    def __init__(self, world: Group, replica: Group | None, plan: Plan, backend: Backend, width: int) -> None:
        self._world, self._replica, self._plan, self._backend, self._width = world, replica, plan, backend, width

    def run(
        self,
        experts: Callable[[Rows, Choices], Rows],
        held: int,
        chosen: int,
        x: Rows,
        choices: Choices,
        residual: Rows | None,
    ) -> Rows:
        """`experts` runs the `held` experts of this rank."""
        world, plan, width, slices = self._world, self._plan, self._width, self._plan.moe_tp_size

        def send(x: Tensor, choices: Tensor) -> Sequence[Tensor]:
            own = self._own(len(x), world.index)
            order, loads = _sort_pairs(choices[own], plan.moe_ep_size, held)
            sent_loads = loads.repeat_interleave(slices, dim=0).unbind()
            arriving = torch.stack(list(world.trade(sent_loads, [held] * world.size)))
            by_holder = x[own][order // chosen].split(loads.sum(1).tolist())
            sent = [rows for rows in by_holder for _ in range(slices)]
            rows = torch.cat(list(world.trade(sent, (arriving.sum(1) * width).tolist()))).view(-1, width)
            local = torch.arange(held, device=x.device).repeat(world.size).repeat_interleave(arriving.flatten())
            ones = torch.ones(len(rows), 1, dtype=torch.float32, device=x.device)
            return rows, ones, local.int()[:, None], arriving.sum(1, keepdim=True).int()

        def receive(
            answers: Tensor, counts: Tensor, weights: Tensor, choices: Tensor, residual: Tensor | None = None
        ) -> Sequence[Tensor]:
            own = self._own(len(choices), world.index)
            order, loads = _sort_pairs(choices[own], plan.moe_ep_size, held)
            sizes = (loads.sum(1) * width).repeat_interleave(slices).tolist()
            parts = world.trade(answers.split(counts[:, 0].tolist()), sizes)
            by_expert = torch.cat([add_in_order(parts[at : at + slices]) for at in range(0, world.size, slices)])
            weighted = by_expert.view(-1, width) * weights[own].flatten()[order, None]
            # A stable sort by token leaves each token's pairs in expert order.
            by_token = weighted[(order // chosen).argsort(stable=True)].view(-1, chosen, width)
            total = self._rejoin(add_in_order(by_token.unbind(1)).to(answers.dtype), len(choices))
            return [total if residual is None else total + residual]

        backend, tokens = self._backend, self._backend.limits.tokens
        most = plan.attn_dp_size * tokens * min(chosen, held)
        rooms = Room(most, width), Room(most, 1), Room(most, 1, torch.int32), Room(world.size, 1, torch.int32)
        rows, ones, local, counts = backend.apply(send, [x, choices.experts], rooms)
        inputs = [experts(rows, Choices(ones, local)), counts, choices.weights, choices.experts]
        return backend.apply(receive, inputs + ([] if residual is None else [residual]), [Room(tokens, width)])[0]

    def _own(self, tokens: int, rank: int) -> slice:
        return share(tokens, self._plan.attn_tp_size, rank)

    def _rejoin(self, rows: Tensor, tokens: int) -> Tensor:
        if not (replica := self._replica):
            return rows
        shares = (self._own(tokens, rank) for rank in replica.members)
        parts = replica.trade([rows] * replica.size, [(each.stop - each.start) * self._width for each in shares])
        return torch.cat(list(parts)).view(-1, self._width)


def _sort_pairs(choices: Tensor, holders: int, held: int) -> tuple[Tensor, Tensor]:
    """The pairs in order of expert, and how many each expert has, as `[holders, held]`."""
    experts = choices.flatten().long()
    return experts.argsort(stable=True), experts.bincount(minlength=holders * held).view(holders, held)


class Teams:
    """One rank's team for each kind of module."""

    def __init__(
        self, plan: Plan, groups: dict[int, Group], backend: Backend, width: int, dtype: torch.dtype = torch.float32
    ) -> None:
        """`groups` has this rank's group of each size above 1. The activations have `width` and `dtype`."""

        def team(size: int) -> Team:
            return Team(groups.get(size), plan, backend, width, dtype)

        self.attention, self.dense = team(plan.attn_tp_size), team(plan.dense_tp_size)
        self.experts, self.shared = team(plan.moe_tp_size), team(plan.shared_tp_size)
        self.embedding, self.head = team(plan.embed_tp_size), team(plan.lmhead_tp_size)
        self.dispatcher = None
        if plan.moe_ep_size > 1:
            self.dispatcher = Dispatcher(groups[plan.world_size], groups.get(plan.attn_tp_size), plan, backend, width)
