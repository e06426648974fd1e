"""What the engine hands to a backend, and gets back: one packed batch, with no padding. It needs no torch."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Logits = npt.NDArray[np.float32]

PAGE_SIZE = 16
"""Tokens in a page of the cache."""
NO_SLOT = -1
NO_TOKEN = -1
"""What is drawn from logits that are not finite."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Paged:
    """State for each token, in blocks that are pages. A chunk's table has position `p` in entry `p // PAGE_SIZE`."""

    window: int = 0
    """If not 0, a token sees only this many, and the table's entries for older ones name the spare block."""
    ranks: int = 1
    """With `kvp_size`, a block is a page on each of this many ranks, and a table has an entry for as many pages."""

    def blocks_for(self, tokens: int, step_tokens: int) -> int:
        """The most that a sequence of that length holds at once."""
        bound = pages_for(self.window) + pages_for(step_tokens) + 1
        return min(pages_for(tokens), bound) if self.window else pages_for(-(-tokens // self.ranks))


@dataclass(frozen=True)
class Recurrent:
    """State of a fixed size, in blocks that are slots.

    A chunk's table has the slot to start from, and then for each token the slot that takes the state after it. NO_SLOT
    starts from zeros, or keeps nothing.
    """

    def blocks_for(self, tokens: int, step_tokens: int) -> int:
        """The state now, and at the last page's end."""
        return 2


State = Paged | Recurrent


class Draw(NamedTuple):
    """All that choosing one token takes. `noise` is uniform in [0, 1)."""

    temperature: float
    top_k: int
    top_p: float
    noise: float
    min_p: float = 0.0


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, from position `start` on."""

    token_ids: Sequence[int]
    """After a step with a `Late` result, `~n` stands for the `n`th token that it draws."""
    start: int
    tables: Sequence[Sequence[int]]
    """One for each group of `Limits.blocks`."""
    draws: Sequence[Draw | None] = ()
    """One for each of the last tokens, whose output is wanted: how to draw from it, or None for the logits."""
    replica: int = 0
    adapter: int = 0
    """Its LoRA adapter, numbered from 1."""
    token_types: Sequence[int] = ()
    """In an encoder, which text of a pair each token belongs to."""


class Step:
    """Chunks, end to end."""

    def __init__(self, chunks: Sequence[Chunk] = ()) -> None:
        self.chunks = chunks
        self.token_ids: list[int] = []
        self.token_types: list[int] = []
        self.positions: list[int] = []
        self.output_rows: list[int] = []
        self.draws: list[Draw | None] = []
        self.bounds = [0]
        """Chunk `i` has the rows from `bounds[i]` to `bounds[i + 1]`."""
        for token_ids, start, _, draws, _, _, token_types in chunks:
            self.token_ids += token_ids
            self.token_types += token_types
            self.positions += range(start, start + len(token_ids))
            self.bounds.append(end := len(self.token_ids))
            self.output_rows += range(end - len(draws), end)
            self.draws += draws

    def table(self, group: int) -> tuple[list[int], list[int]]:
        """For each token, where its chunk's table starts; and the chunks' tables, end to end."""
        starts: list[int] = []
        entries: list[int] = []
        for chunk in self.chunks:
            starts += [len(entries)] * len(chunk.token_ids)
            entries += chunk.tables[group]
        return starts, entries

    def by_chunk(self) -> Iterator[tuple[slice, Chunk]]:
        """Each with its rows."""
        return zip(map(slice, self.bounds, self.bounds[1:]), self.chunks, strict=True)


@dataclass(frozen=True)
class Result:
    """A step's output rows. A device may draw for any row that has a `Draw`, and then keeps that row's logits."""

    logits: Logits
    """`[rows, vocabulary]`, of those that were not drawn. The next step may overwrite them."""
    tokens: Mapping[int, int] = field(default_factory=dict)
    """Of those that were, by their place among the output rows."""

    def rows(self) -> list[Logits | int]:
        logits, count = iter(self.logits), len(self.logits) + len(self.tokens)
        return [self.tokens[place] if place in self.tokens else next(logits) for place in range(count)]


class Late(Result):
    """Of a step that the device is still running. Reading it waits, and it need never be read.

    The device runs steps in order, and draws for every row that has a `Draw`. Those tokens outlast later steps.
    """

    def __init__(self, wait: Callable[[], Result]) -> None:
        self._wait = functools.cache(wait)

    @property
    def logits(self) -> Logits:
        return self._wait().logits

    @property
    def tokens(self) -> Mapping[int, int]:
        return self._wait().tokens

    def rows(self) -> list[Logits | int]:
        return self._wait().rows()


RunStep = Callable[[Step], Result]


@dataclass(frozen=True)
class Limits:
    """The largest step and cache, for which a backend sets memory aside."""

    tokens: int
    sequences: int
    context: int
    blocks: Mapping[State, int]
    """Layers with the same kind of state are a group, which has this many blocks, and after them a spare one.

    The paged groups come first.
    """

    @property
    def table_entries(self) -> int:
        """The most in one group's tables, padding included."""
        return self.sequences * pages_for(self.context) + 2 * self.tokens

    def padding(self) -> Chunk:
        """A token that touches no sequence's state."""
        tables = [[spare] if isinstance(state, Paged) else [NO_SLOT] * 2 for state, spare in self.blocks.items()]
        return Chunk([0], 0, tables)
