"""`cp_size`: a prompt's tokens are spread over the ranks, while its cache and its decoding stay with its owner.

Each rank is a replica, and keeps room for one more context, in which it holds the pages of the prompts that it helps
with. A chunk is cut between pages, so each page has one writer, who sends it round before the layer attends.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treadle.backends.operands import (
    Angles,
    Batch,
    Cache,
    CacheSpec,
    Compression,
    Heads,
    LatentHeads,
    Norm,
    Rows,
    Selection,
    TokenSpec,
)
from treadle.backends.step import PAGE_SIZE, Chunk, Limits, Paged, Recurrent, pages_for
from treadle.distributed.group import Group
from treadle.distributed.micro_batches import piece_of
from treadle.distributed.shared_cache import SharedCache
from treadle_common.errors import UserError

_Route = tuple[list[list[int]], list[list[int]]]
"""The blocks that go to each member of the group, and those that come from each."""


def check_caches(caches: Sequence[CacheSpec]) -> None:
    if any(isinstance(each.state, Recurrent) for each in caches):
        raise UserError("a recurrent layer takes a prompt's tokens one after another, so cp_size must be 1")


def zigzag(start: int, end: int, ranks: int) -> list[tuple[int, int, int]]:
    """Positions, cut between pages, as (rank, start, end). A later token costs more, so the ranks go there and back.

    Of `2 * ranks - 1` pages or more, rank 0 has the first, which may be half full, and the last, with the output.
    """
    first, count = start // PAGE_SIZE, pages_for(end) - start // PAGE_SIZE
    cuts = ((first + (count * index + ranks) // (2 * ranks)) * PAGE_SIZE for index in range(1, 2 * ranks))
    takers, spans = [*range(ranks), *reversed(range(ranks))], itertools.pairwise([start, *cuts, end])
    return [(rank, low, high) for rank, (low, high) in zip(takers, spans, strict=True) if low < high]


@dataclass(frozen=True)
class _Spread:
    """One chunk, and who works on it."""

    chunk: Chunk
    replicas: Sequence[int]
    """Its owner, and then the helpers."""
    rooms: Sequence[range]
    """For each group of the cache, the blocks in which helpers hold the pages that it sees, up to its last."""

    @property
    def end(self) -> int:
        return self.chunk.start + len(self.chunk.token_ids)

    def pieces(self) -> Iterator[tuple[int, int, int]]:
        return (
            (self.replicas[at], low, high) for at, low, high in zigzag(self.chunk.start, self.end, len(self.replicas))
        )

    def first_page(self, group: int) -> int:
        return pages_for(self.end) - len(self.rooms[group])

    def table(self, group: int, replica: int) -> Sequence[int]:
        if replica == self.chunk.replica:
            return self.chunk.tables[group]
        return [self.rooms[group][0]] * self.first_page(group) + [*self.rooms[group]]

    def follows(self, earlier: "_Spread", group: int) -> bool:
        """No step lies between the two, so the same pages still hold the same keys."""
        now, then = self.chunk.tables[group], earlier.chunk.tables[group]
        return (
            (self.replicas, self.chunk.start) == (earlier.replicas, earlier.end)
            and self.rooms[group].start == earlier.rooms[group].start
            and self.first_page(group) == earlier.first_page(group)
            and now[: len(then)] == then
        )


class ContextParallel(SharedCache):
    def __init__(self, group: Group, limits: Limits, replicas: int) -> None:
        super().__init__(group, limits)
        self._replicas, self._replica = replicas, group.members[group.index] % replicas
        self._windows = [state.window for state in limits.blocks if isinstance(state, Paged)]
        self._rooms = [  # After the spare block.
            range(count + 1, count + 1 + state.blocks_for(limits.context, limits.tokens))
            for state, count in limits.blocks.items()
        ]
        blocks = {state: room.stop for state, room in zip(limits.blocks, self._rooms, strict=True)}
        # As many chunks as there are ranks may be spread, and each gives a rank two pieces.
        self.backend_limits = replace(limits, sequences=limits.sequences + 2 * group.size, blocks=blocks)
        self._of_model: list[_Spread] = []
        self._routes: list[_Route] = []
        """For each group of the cache, unless this step spreads nothing."""

    def rewrite(self, chunks: Sequence[Chunk], is_draft: bool) -> Sequence[Chunk]:
        spreads = self._as_for_model(chunks) if is_draft else self._choose(chunks)
        earlier, size = [] if is_draft else self._of_model, self._group.size
        here = [each for each in spreads.values() if each.chunk.replica // size == self._replica // size]
        self._routes = [self._route(here, earlier, group) for group in range(len(self._rooms)) if here]
        self.may_cut = not spreads
        if not is_draft:
            self._of_model = [*spreads.values()]
        pieces = (self._cut(spreads[at]) if at in spreads else [chunk] for at, chunk in enumerate(chunks))
        return [*itertools.chain(*pieces)]

    def _choose(self, chunks: Sequence[Chunk]) -> dict[int, _Spread]:
        """Longest first, a chunk goes to as many of the idlest ranks as will have less to do than its owner had."""
        size, loads, spreads = self._group.size, [0] * self._replicas, dict[int, _Spread]()
        for chunk in chunks:
            loads[chunk.replica] += len(chunk.token_ids)
        for at, chunk in sorted(enumerate(chunks), key=lambda pair: -len(pair[1].token_ids)):
            owner, end = chunk.replica, chunk.start + len(chunk.token_ids)
            if (most := min(size, (pages_for(end) - chunk.start // PAGE_SIZE + 1) // 2)) < 2:
                continue
            members = range(owner - owner % size, owner - owner % size + size)
            taken = [each for each in spreads.values() if each.chunk.replica in members]
            if not (rooms := self._find_rooms(chunk, taken)):
                continue
            idlest = sorted((each for each in members if each != owner), key=loads.__getitem__)
            for count in range(most, 1, -1):
                spread, after = _Spread(chunk, [owner, *sorted(idlest[: count - 1])], rooms), loads.copy()
                for replica, low, high in spread.pieces():
                    after[owner] -= high - low
                    after[replica] += high - low
                if max(after[each] for each in spread.replicas) < loads[owner]:
                    spreads[at], loads = spread, after
                    break
        return spreads

    def _find_rooms(self, chunk: Chunk, taken: Sequence[_Spread]) -> list[range] | None:
        starts = [each.stop for each in taken[-1].rooms] if taken else [each.start for each in self._rooms]
        last = pages_for(chunk.start + len(chunk.token_ids))
        firsts = (max(chunk.start + 1 - window, 0) // PAGE_SIZE if window else 0 for window in self._windows)
        rooms = [range(start, start + last - first) for start, first in zip(starts, firsts, strict=True)]
        fits = all(own.stop <= whole.stop for own, whole in zip(rooms, self._rooms, strict=True))
        return rooms if fits and len(taken) < self._group.size else None

    def _as_for_model(self, chunks: Sequence[Chunk]) -> dict[int, _Spread]:
        """An MTP layer reads the model's states where they were made, so its tokens go the same way."""

        def name(chunk: Chunk) -> tuple[int, ...]:
            return chunk.replica, chunk.start, len(chunk.token_ids), chunk.tables[0][chunk.start // PAGE_SIZE]

        known = {name(each.chunk): each for each in self._of_model}
        found = ((at, chunk, known.get(name(chunk))) for at, chunk in enumerate(chunks))
        spreads = {at: replace(spread, chunk=chunk) for at, chunk, spread in found if spread}
        return spreads if len(spreads) == len(known) else {}  # An owner with all of its chunk has no rows to spare.

    def _cut(self, spread: _Spread) -> Iterator[Chunk]:
        for replica, low, high in spread.pieces():
            tables = [spread.table(group, replica) for group in range(len(self._rooms))]
            piece = piece_of(spread.chunk, low - spread.chunk.start, high - spread.chunk.start)
            yield piece._replace(replica=replica, tables=tables)

    def _route(self, spreads: Sequence[_Spread], earlier: Sequence[_Spread], group: int) -> _Route:
        size, own = self._group.size, self._replica
        sent: list[list[int]] = [[] for _ in range(size)]
        received: list[list[int]] = [[] for _ in range(size)]
        for spread in (each for each in spreads if own in each.replicas):
            table, chunk = spread.table(group, own), spread.chunk
            pages = [(writer, low // PAGE_SIZE, pages_for(high)) for writer, low, high in spread.pieces()]
            if not any(spread.follows(each, group) for each in earlier):  # The helpers lack the pages before it.
                pages.append((chunk.replica, spread.first_page(group), chunk.start // PAGE_SIZE))
            for writer, first, stop in pages:
                if writer != own:
                    received[writer % size] += table[first:stop]
                for reader in (each for each in spread.replicas if writer == own != each):
                    sent[reader % size] += table[first:stop]
        return sent, received

    # The operators that write to a cache

    def write_cache(
        self, batch: Batch, qkv: Rows, angles: Angles[Rows], cache: Cache[Heads], norms: tuple[Norm, Norm] | None = None
    ) -> Rows:
        queries = self._backend.write_cache(batch, qkv, angles, cache, norms)
        self._send_round(cache)
        return queries

    def write_latent_cache(
        self,
        batch: Batch,
        queries: Rows,
        absorbed: Rows,
        latents: Rows,
        angles: Angles[Rows],
        cache: Cache[LatentHeads],
        norm: Norm,
    ) -> Rows:
        queries = self._backend.write_latent_cache(batch, queries, absorbed, latents, angles, cache, norm)
        self._send_round(cache)
        return queries

    def write_tokens(self, batch: Batch, x: Rows, cache: Cache[TokenSpec]) -> None:
        self._backend.write_tokens(batch, x, cache)
        self._send_round(cache)

    def write_compressed(
        self, batch: Batch, recent: Selection[Rows], how: Compression, cache: Cache[TokenSpec]
    ) -> None:
        self._backend.write_compressed(batch, recent, how, cache)
        self._send_round(cache)

    def _send_round(self, cache: Cache[CacheSpec]) -> None:
        def exchange() -> list[Tensor]:
            for tensor in cache.tensors if self._routes else ():
                (sent, received), pages = self._routes[cache.group], tensor.view(self._rooms[cache.group].stop + 1, -1)
                outgoing = pages.index_select(0, _joined(sent, pages.device)).split([*map(len, sent)])
                parts = self._group.all_to_all(outgoing, [len(each) * pages.shape[1] for each in received])
                pages.index_copy_(0, _joined(received, pages.device), torch.cat(list(parts)).view(-1, pages.shape[1]))
            return []

        self._backend.apply(exchange, [], [])


def _joined(blocks: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return torch.tensor([*itertools.chain(*blocks)], dtype=torch.long, device=device)
