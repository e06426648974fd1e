"""What the engine hands to a model: one packed batch, with no padding."""

from collections.abc import Callable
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
