"""A step on the device, cut into the requests that the attention operator takes.

The operator reads pages of 16 tokens only for a request of one query token, or of up to 16 in latent attention.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from treadle.backends.ascend.operator_limits import MOST_LATENT_QUERIES, MOST_REQUESTS
from treadle.step import PAGE_SIZE, Limits, Step, pages_for

_MOST_DECODED = 16  # Tokens of one sequence in a step that still counts as decode: the last one, and drafts.


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    row: int
    tokens: int
    length: int
    """Of the context that they end."""
    table_start: int


@dataclass(frozen=True)
class Paged:
    """The requests of one call that reads the cache in place."""

    table: Tensor
    """int32 `[requests, pages]`"""
    lengths: Sequence[int] | Tensor
    """Of each context. A tensor in a GE graph, and nowhere else."""
    ends: Sequence[int] | None = None
    """The running total of query tokens, unless each request has one."""


@dataclass(frozen=True)
class Decode:
    """A step in which each token is a request and an output row. Its shapes depend on the number of rows alone."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    """`[tokens, 1]`"""
    paged: Paged


class Mixed:
    """Any step. What a kind of attention needs is made when its first layer asks."""

    def __init__(self, step: Step, limits: Limits, device: torch.device) -> None:
        self._limits, self._device = limits, device
        self._pages = np.array(step.page_tables)
        self._contexts: dict[int, list[tuple[slice, Tensor]]] = {}
        self.token_ids, self.positions = self._indices(step.token_ids), self._indices(step.positions)
        self.output_rows, self.slots = self._indices(step.output_rows), self._indices(_slots(step))[:, None]
        self._runs = [
            Run(rows.start, len(rows), step.positions[rows[-1]] + 1, step.table_starts[rows.start])
            for rows in step.sequence_rows()
        ]

    @functools.cached_property
    def sequences(self) -> list[tuple[slice, Tensor]]:
        """Each one's rows and the slots of its whole context, as the reference backend reads them."""
        return [self._context(run, 0) for run in self._runs]

    def prompts(self, window: int) -> list[tuple[slice, Tensor]]:
        """The rows of each sequence that has several, and the slots that they see."""
        if window not in self._contexts:
            self._contexts[window] = [self._context(run, window) for run in self._runs if run.tokens > 1]
        return self._contexts[window]

    @functools.cached_property
    def singles(self) -> list[tuple[Tensor, Paged]]:
        """The rows and requests of the calls for the sequences that have one token."""
        return self._calls([run for run in self._runs if run.tokens == 1])

    @functools.cached_property
    def pieces(self) -> list[tuple[Tensor, Paged]]:
        """The same for all sequences, cut as short as latent attention needs."""
        pieces = []
        for run in self._runs:
            for done in range(0, run.tokens, MOST_LATENT_QUERIES):
                tokens = min(MOST_LATENT_QUERIES, run.tokens - done)
                pieces.append(Run(run.row + done, tokens, run.length - run.tokens + done + tokens, run.table_start))
        return self._calls(pieces)

    def _calls(self, runs: list[Run]) -> list[tuple[Tensor, Paged]]:
        """A call's contexts may not add up to more pages than the cache has, and shared pages count each time."""
        groups: list[list[Run]] = []
        room = 0
        for run in runs:
            if pages_for(run.length) > room or len(groups[-1]) == MOST_REQUESTS:
                groups.append([])
                room = self._limits.pages + 1
            groups[-1].append(run)
            room -= pages_for(run.length)
        return [self._call(group) for group in groups]

    def _call(self, runs: list[Run]) -> tuple[Tensor, Paged]:
        rows = [row for run in runs for row in range(run.row, run.row + run.tokens)]
        lengths = [run.length for run in runs]
        table = _table(self._pages, [run.table_start for run in runs], lengths, self._device)
        ends = list(itertools.accumulate(run.tokens for run in runs)) if len(rows) > len(runs) else None
        return self._indices(rows), Paged(table, lengths, ends)

    def _context(self, run: Run, window: int) -> tuple[slice, Tensor]:
        seen = np.arange(max(0, run.length - run.tokens + 1 - window) if window else 0, run.length)
        slots = self._pages[run.table_start + seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
        return slice(run.row, run.row + run.tokens), self._indices(slots)

    def _indices(self, values: npt.ArrayLike) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)


def is_decode(step: Step, rows: int, limits: Limits) -> bool:
    """Whether the step, padded to `rows`, can be a `Decode`."""
    tokens = len(step.token_ids)
    return (
        list(step.output_rows) == list(range(tokens))
        and rows <= MOST_REQUESTS
        and all(len(run) <= _MOST_DECODED for run in step.sequence_rows())
        and sum(pages_for(position + 1) for position in step.positions) + rows - tokens <= limits.pages + 1
    )


def decode(step: Step, rows: int, limits: Limits, device: torch.device) -> Decode:
    """Padding is the first token of a sequence that lies in the spare page, which follows all the others."""
    padding, spare = rows - len(step.token_ids), limits.pages
    columns = [step.token_ids, step.positions, _slots(step)]
    padded = [[*column, *[filler] * padding] for column, filler in zip(columns, (0, 0, spare * PAGE_SIZE), strict=True)]
    token_ids, positions, slots = (torch.tensor(column, dtype=torch.long, device=device) for column in padded)
    lengths = [position + 1 for position in padded[1]]
    starts = [*step.table_starts, *[len(step.page_tables)] * padding]
    table = _table(np.array([*step.page_tables, spare]), starts, lengths, device)
    table = functional.pad(table, (0, pages_for(limits.context) - table.shape[1]))
    return Decode(token_ids, positions, slots[:, None], Paged(table, lengths))


def _slots(step: Step) -> list[int]:
    return [
        step.page_tables[start + position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
        for start, position in zip(step.table_starts, step.positions, strict=True)
    ]


def _table(pages: npt.NDArray[np.int64], starts: list[int], lengths: list[int], device: torch.device) -> Tensor:
    """The operator does not check page numbers, so those past a context's end repeat its last."""
    last = (np.array(lengths)[:, None] - 1) // PAGE_SIZE
    places = np.array(starts)[:, None] + np.minimum(np.arange(last.max() + 1), last)
    return torch.as_tensor(pages[places], dtype=torch.int32, device=device)
