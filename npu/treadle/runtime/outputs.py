"""What generation returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # `import treadle` need not wait for numpy.
    from treadle.engine.sampling.logprobs import Logprob

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Output:
    """The continuation of one prompt."""

    text: str
    """Without the stop string or the end-of-sequence token."""
    token_ids: list[int]
    """The new tokens, with the end-of-sequence token if one came."""
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int = field(default=0, compare=False)
    """Of the prompt, those that were not computed again. Answers are equal whatever this is."""
    logprobs: "list[Logprob] | None" = None
    """For each of `token_ids`, if the sampling asked."""


@dataclass(frozen=True)
class Piece:
    """One new token's worth of a stream. A prompt's pieces join to its `Output.text`."""

    index: int
    """Which prompt it continues."""
    text: str
    """Empty while a character is incomplete, or the text could still become a stop string."""
    output: Output | None
    """Set on the prompt's last piece."""
    token_id: int | None = field(default=None, compare=False)
    logprobs: "Sequence[Logprob]" = field(default=(), compare=False)
