"""Each (token, expert) pair travels to the ranks that hold the expert, and back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.backends.interface import AnyBackend
from treadle.backends.operands import Choices, Rows, RowsSpec
from treadle.config.plan import Plan
from treadle.distributed.group import Group, add_in_order
from treadle.distributed.plan import share


class ExpertParallel:
    """The ranks of a replica each send their share of its tokens."""

    def __init__(self, world: Group, replica: Group | None, plan: Plan, backend: AnyBackend, width: int) -> None:
        self._world, self._replica, self._plan, self._backend, self._width = world, replica, plan, backend, width

    def run(
        self,
        experts: Callable[[Rows, Choices[Rows]], Rows],
        held: int,
        chosen: int,
        most_here: int,
        x: Rows,
        choices: Choices[Rows],
        residual: Rows | None,
    ) -> Rows:
        """`experts` runs the `held` experts of this rank, which takes up to `most_here` of a token's choices."""
        world, plan, width, slices = self._world, self._plan, self._width, self._plan.moe_tp_size

        def send(x: Tensor, choices: Tensor) -> Sequence[Tensor]:
            own = self._own(len(x), world.index)
            order, loads = _sort_pairs(choices[own], plan.moe_ep_size, held)
            sent_loads = loads.repeat_interleave(slices, dim=0).unbind()
            arriving = torch.stack(list(world.all_to_all(sent_loads, [held] * world.size)))
            by_holder = x[own][order // chosen].split(loads.sum(1).tolist())
            sent = [rows for rows in by_holder for _ in range(slices)]
            rows = torch.cat(list(world.all_to_all(sent, (arriving.sum(1) * width).tolist()))).view(-1, width)
            local = torch.arange(held, device=x.device).repeat(world.size).repeat_interleave(arriving.flatten())
            ones = torch.ones(len(rows), 1, dtype=torch.float32, device=x.device)
            return rows, ones, local.int()[:, None], arriving.sum(1, keepdim=True).int()

        def receive(
            answers: Tensor, counts: Tensor, weights: Tensor, choices: Tensor, residual: Tensor | None = None
        ) -> Sequence[Tensor]:
            own = self._own(len(choices), world.index)
            order, loads = _sort_pairs(choices[own], plan.moe_ep_size, held)
            sizes = (loads.sum(1) * width).repeat_interleave(slices).tolist()
            parts = world.all_to_all(answers.split(counts[:, 0].tolist()), sizes)
            by_expert = torch.cat([add_in_order(parts[at : at + slices]) for at in range(0, world.size, slices)])
            weighted = by_expert.view(-1, width) * weights[own].flatten()[order, None]
            # A stable sort by token leaves each token's pairs in expert order.
            by_token = weighted[(order // chosen).argsort(stable=True)].view(-1, chosen, width)
            total = self._rejoin(add_in_order(by_token.unbind(1)).to(answers.dtype), len(choices))
            return [total if residual is None else total + residual]

        backend, tokens = self._backend, self._backend.limits.tokens
        most = plan.replicas * tokens * most_here
        specs = (
            RowsSpec(most, width),
            RowsSpec(most, 1),
            RowsSpec(most, 1, torch.int32),
            RowsSpec(world.size, 1, torch.int32),
        )
        rows, ones, local, counts = backend.apply(send, [x, choices.experts], specs)
        inputs = [experts(rows, Choices(ones, local)), counts, choices.weights, choices.experts]
        return backend.apply(receive, inputs + ([] if residual is None else [residual]), [RowsSpec(tokens, width)])[0]

    def _own(self, tokens: int, rank: int) -> slice:
        return share(tokens, self._plan.replica_size, rank)

    def _rejoin(self, rows: Tensor, tokens: int) -> Tensor:
        if not (replica := self._replica):
            return rows
        shares = (self._own(tokens, rank) for rank in replica.members)
        parts = replica.all_to_all([rows] * replica.size, [(each.stop - each.start) * self._width for each in shares])
        return torch.cat(list(parts)).view(-1, self._width)


def _sort_pairs(choices: Tensor, holders: int, held: int) -> tuple[Tensor, Tensor]:
    """The pairs in order of expert, and how many each expert has, as `[holders, held]`."""
    experts = choices.flatten().long()
    return experts.argsort(stable=True), experts.bincount(minlength=holders * held).view(holders, held)
