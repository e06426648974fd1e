"""What generation returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:  # `import treadle` need not wait for numpy.
    from treadle.engine.sampling.logprobs import Logprob

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    """A whole call. It names one of the tools, and fits its schema."""

    id: str = field(compare=False)
    name: str
    arguments: dict[str, Any]
    arguments_json: str
    """The text to which the stream's deltas join."""


@dataclass(frozen=True)
class ToolCallDelta:
    """More of a call. Only its first delta has the `id` and the `name`."""

    index: int
    """Which of the answer's calls it belongs to."""
    id: str | None = field(compare=False)
    name: str | None
    arguments: str
    """More of their JSON text."""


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
    reasoning: str | None = None
    """What a chat model thought before it answered."""
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    cut_call: ToolCallDelta | None = None
    """All that had come of a call in which the tokens ran out. It is not among `tool_calls`."""
    stop_string: str | None = None
    """The one that ended the answer."""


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
    reasoning: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()
