"""`kvp_size`: a sequence's pages are dealt out to the ranks in turn, and their partial attentions are merged.

The ranks of a group run the same tokens. Windows and recurrent states, which do not grow, are whole on each.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from treadle.backends.operands import Batch, Cache, CacheSpec, Heads, LatentHeads, Rows, RowsSpec, TokenSpec
from treadle.backends.step import PAGE_SIZE, Chunk, Limits, Paged, Step, pages_for
from treadle.distributed.group import Group
from treadle.distributed.shared_cache import SharedCache
from treadle_common.errors import UserError


def check_caches(caches: Sequence[CacheSpec]) -> None:
    if any(isinstance(each, TokenSpec) for each in caches):
        raise UserError("kvp_size is not implemented for sparse attention, which picks single tokens; use cp_size")
    if all(each.state != Paged() for each in caches):
        raise UserError("no layer of this model attends to the whole context, so kvp_size has nothing to spread")


class KvParallel(SharedCache):
    def __init__(self, group: Group, limits: Limits) -> None:
        super().__init__(group, limits)
        spread = Paged(ranks=group.size)
        self._spread, self._spare = list(limits.blocks).index(spread), limits.blocks[spread]
        blocks = {Paged() if state == spread else state: count for state, count in limits.blocks.items()}
        self.backend_limits = replace(limits, blocks=blocks)

    def rewrite(self, chunks: Sequence[Chunk], is_draft: bool) -> Sequence[Chunk]:
        """What belongs in another rank's page is written to the spare one."""
        size, index, rewritten = self._group.size, self._group.index, []
        for chunk in chunks:
            pages = [self._spare] * pages_for(chunk.start + len(chunk.token_ids))
            pages[index::size] = chunk.tables[self._spread][: len(pages[index::size])]
            rewritten.append(self._with_pages(chunk, pages))
        return rewritten

    def attend(
        self, batch: Batch, queries: Rows, cache: Cache[Heads | LatentHeads], lse: bool = False
    ) -> tuple[Rows, Rows | None]:
        backend, group = self._backend, self._group
        if cache.group != self._spread:
            return backend.attend(batch, queries, cache, lse)

        def merge(mixed: Tensor, totals: Tensor) -> Sequence[Tensor]:
            is_blind = torch.tensor(batch.step.positions, device=mixed.device)[:, None] < group.index * PAGE_SIZE
            totals = totals.masked_fill(is_blind, -torch.inf)
            everyone = torch.stack(list(group.all_to_all([totals] * group.size, [totals.numel()] * group.size)))
            # In float32, the last bit of torch's exponential may depend on a value's place in the batch.
            everyone = everyone.view(group.size, *totals.shape).to(torch.float64 if mixed.is_cpu else torch.float32)
            whole = everyone.logsumexp(0)
            weights = (everyone[group.index] - whole).exp().float()
            weighted = (torch.unflatten(mixed, 1, (totals.shape[1], -1)) * weights[..., None]).flatten(1)
            return group.all_reduce(weighted.masked_fill(is_blind, 0)).to(mixed.dtype), whole.float()

        mixed, totals = backend.attend(batch.view(self._own_keys), queries, cache, lse=True)
        assert totals is not None
        specs = [RowsSpec(each.shape[0], each.shape[1]) for each in (mixed, totals)]
        mixed, totals = backend.apply(merge, [mixed, totals], specs)
        return mixed, totals if lse else None

    def _own_keys(self, step: Step) -> Step:
        """This rank's pages, as if they were the whole sequence, with each token at the last key that it may see."""
        size, index = self._group.size, self._group.index

        def last_seen(position: int) -> int:
            rounds, rest = divmod(position + 1, size * PAGE_SIZE)
            return max(rounds * PAGE_SIZE + min(max(rest - index * PAGE_SIZE, 0), PAGE_SIZE) - 1, 0)

        own = [self._with_pages(each, each.tables[self._spread][index::size] or [self._spare]) for each in step.chunks]
        return _SingleTokens(Step(own), [*map(last_seen, step.positions)])

    def _with_pages(self, chunk: Chunk, pages: Sequence[int]) -> Chunk:
        return chunk._replace(tables=[pages if at == self._spread else each for at, each in enumerate(chunk.tables)])


class _SingleTokens(Step):
    """A step's tokens at any positions, each as a chunk. Those of one sequence still share its table."""

    def __init__(self, step: Step, positions: Sequence[int]) -> None:
        super().__init__([Chunk([0], at, chunk.tables) for rows, chunk in step.by_chunk() for at in positions[rows]])
        self._step = step

    def table(self, group: int) -> tuple[list[int], list[int]]:
        return self._step.table(group)
