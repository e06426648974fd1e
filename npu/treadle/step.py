"""What the engine hands to a model: one packed batch, with no padding."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

PAGE_SIZE = 16
"""Tokens in a page of the cache."""


class Draw(NamedTuple):
    """All that choosing one token takes. `noise` is uniform in [0, 1)."""

    temperature: float
    top_k: int
    top_p: float
    noise: float


@dataclass
class Step:
    """The tokens of several sequences, end to end. Each sequence's tokens are consecutive, in order of position.

    Position `p` of a token's sequence is cached in slot `p % PAGE_SIZE` of page
    `page_tables[table_starts[token] + p // PAGE_SIZE]`.
    """

    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    table_starts: list[int] = field(default_factory=list)
    page_tables: list[int] = field(default_factory=list)
    output_rows: list[int] = field(default_factory=list)
    """The tokens whose logits are wanted."""
    draws: list[Draw] | None = None
    """One for each output row, if no request needs more than the token that is drawn."""
    replica_tokens: list[int] = field(default_factory=lambda: [0])
    """How many of the tokens are each replica's, in order. Each has its own pages, and a backend sees one part."""

    def append(self, replica: int, token_ids: Sequence[int], start: int, pages: Sequence[int], outputs: int) -> None:
        """Adds a sequence's tokens from position `start` on, of which the last `outputs` are output rows."""
        count = len(token_ids)
        self.token_ids += token_ids
        self.positions += range(start, start + count)
        self.table_starts += [len(self.page_tables)] * count
        self.page_tables += pages
        self.output_rows += range(len(self.token_ids) - outputs, len(self.token_ids))
        self.replica_tokens[replica] += count

    def sequence_rows(self) -> list[range]:
        ends = itertools.accumulate(len(list(rows)) for _, rows in itertools.groupby(self.table_starts))
        return [range(*rows) for rows in itertools.pairwise([0, *ends])]

    def part(self, start: int, stop: int) -> "Step":
        """The rows from `start` to `stop`, which are whole sequences."""
        low, high = (
            self.table_starts[row] if row < len(self.token_ids) else len(self.page_tables) for row in (start, stop)
        )
        outputs = slice(bisect.bisect_left(self.output_rows, start), bisect.bisect_left(self.output_rows, stop))
        return Step(
            self.token_ids[start:stop],
            self.positions[start:stop],
            [entry - low for entry in self.table_starts[start:stop]],
            self.page_tables[low:high],
            [row - start for row in self.output_rows[outputs]],
            None if self.draws is None else self.draws[outputs],
            [stop - start],
        )

    def by_replica(self) -> list["Step"]:
        return [self.part(*rows) for rows in itertools.pairwise([0, *itertools.accumulate(self.replica_tokens)])]


@dataclass(frozen=True)
class Limits:
    """The largest step and cache, for which a backend sets memory aside."""

    tokens: int
    sequences: int
    context: int
    pages: int


Logits = npt.NDArray[np.float32]
Tokens = npt.NDArray[np.int64]

RunStep = Callable[[Step], Logits | Tokens]
"""Returns `[len(step.output_rows), vocabulary]`, which the next call may overwrite.

Given `step.draws`, it may return the drawn tokens instead, with -1 for a row whose logits are not finite.
"""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
