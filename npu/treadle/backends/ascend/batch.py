"""A step on the device, cut into the requests that the attention operator takes.

The operator reads pages of 16 tokens only for a request of one query token, or of up to 16 in latent attention. Under a
window, a request's context starts at the first page that it sees.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from treadle.backends.ascend.operator_limits import MOST_LATENT_QUERIES, MOST_REQUESTS
from treadle.backends.reference import TensorBatch
from treadle.backends.step import PAGE_SIZE, Limits, Paged, Step, pages_for

T = TypeVar("T")

_MOST_DECODED = 16  # Tokens of one sequence in a step that still counts as decode: the last one, and drafts.


class _Request(NamedTuple):
    """Consecutive rows of one sequence, and the context that they end."""

    rows: range
    pages: Sequence[int]
    length: int


@dataclass(frozen=True)
class Requests:
    """Those of one call that reads the cache in place."""

    table: Tensor
    """int32 `[requests, pages]`"""
    lengths: Sequence[int] | Tensor
    """Of each context. A tensor in a GE graph, and nowhere else."""
    ends: Sequence[int] | None = None
    """The running total of query tokens, unless each request has one."""


@dataclass
class Decode(TensorBatch):
    """A step in which each token is a request and an output row. Its shapes depend on the number of rows alone."""

    places: list[Tensor]
    """For each paged group, where the tokens are cached, as `[tokens, 1]`."""
    requests: list[Requests]


@dataclass
class Mixed(TensorBatch):
    """Any step. What a group's attention needs is made when its first layer asks."""

    made: dict[tuple[str, int], Any] = field(default_factory=dict)

    def once(self, name: str, group: int, make: Callable[[], T]) -> T:
        if (name, group) not in self.made:
            self.made[name, group] = make()
        made: T = self.made[name, group]
        return made


def places_of(step: Step, group: int, device: torch.device) -> Tensor:
    starts, pages = map(np.array, step.table(group))
    page, offset = np.divmod(step.positions, PAGE_SIZE)
    return torch.as_tensor(pages[starts + page] * PAGE_SIZE + offset, device=device)[:, None]


def calls(
    step: Step, group: int, window: int, limits: Limits, device: torch.device, is_latent: bool
) -> list[tuple[Tensor, Requests]]:
    """The rows and requests of each call: for all chunks in latent attention, else for those of one token.

    A call's contexts may not add up to more pages than the cache has, and shared pages count each time.
    """
    batches: list[list[_Request]] = []
    room, longest = 0, MOST_LATENT_QUERIES if is_latent else 1
    for request in _requests(step, group, window, longest, skip_longer=not is_latent):
        if len(request.pages) > room or len(batches[-1]) == MOST_REQUESTS:
            batches.append([])
            room = limits.blocks[Paged(window)] + 1
        batches[-1].append(request)
        room -= len(request.pages)
    rows = (torch.tensor([row for each in batch for row in each.rows], device=device) for batch in batches)
    return list(zip(rows, (_together(batch, 0, device) for batch in batches), strict=True))


def decode(step: Step, rows: int, limits: Limits, device: torch.device) -> Decode | None:
    """The step padded to `rows`, if it can be a `Decode`."""
    is_short = all(len(chunk.token_ids) <= _MOST_DECODED for chunk in step.chunks)
    if not is_short or rows > MOST_REQUESTS or step.output_rows != list(range(len(step.token_ids))):
        return None
    step, places, requests = Step([*step.chunks, *[limits.padding()] * (rows - len(step.token_ids))]), [], []
    for group, (state, blocks) in enumerate(limits.blocks.items()):
        if isinstance(state, Paged):
            own = _requests(step, group, state.window, 1, skip_longer=False)
            if sum(len(each.pages) for each in own) > blocks + 1:
                return None
            places.append(places_of(step, group, device))
            requests.append(_together(own, state.blocks_for(limits.context, 0), device))
    token_ids, positions = (torch.tensor(each, device=device) for each in (step.token_ids, step.positions))
    return Decode(step, token_ids, positions, None, places, requests)


def lengths_at(positions: Tensor, window: int) -> Tensor:
    """`Requests.lengths`, on the device, for requests of one token."""
    return positions + 1 - ((positions + 1 - window).clamp(min=0) // PAGE_SIZE * PAGE_SIZE if window else 0)


def _requests(step: Step, group: int, window: int, longest: int, skip_longer: bool) -> list[_Request]:
    requests = []
    for rows, chunk in step.by_chunk():
        for row in range(rows.start, rows.stop, longest) if len(chunk.token_ids) <= longest or not skip_longer else ():
            own, start = range(row, min(row + longest, rows.stop)), step.positions[row]
            first, end = max(start + 1 - window, 0) // PAGE_SIZE if window else 0, start + len(own)
            requests.append(_Request(own, chunk.tables[group][first : pages_for(end)], end - first * PAGE_SIZE))
    return requests


def _together(requests: list[_Request], least_width: int, device: torch.device) -> Requests:
    """The operator does not check page numbers, so those past a context's end repeat its last."""
    table = np.empty((len(requests), max(least_width, *(len(each.pages) for each in requests))), np.int32)
    for row, each in zip(table, requests, strict=True):
        row[: len(each.pages)], row[len(each.pages) :] = each.pages, each.pages[-1]
    ends = list(itertools.accumulate(len(each.rows) for each in requests))
    lengths = [each.length for each in requests]
    return Requests(torch.as_tensor(table, device=device), lengths, ends if ends[-1] > len(requests) else None)
