"""What every dialect's reply does. A stream's events and a whole reply are built from the same pieces."""

import abc
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from treadle.runtime.outputs import Output, Piece, ToolCallDelta
from treadle.runtime.requests import Generation
from treadle.server.dialects.bodies import Generate
from treadle.server.errors import ApiError
from treadle.text.tokenizer import Tokenizer

G = TypeVar("G", bound=Generate)


@dataclass
class Usage:
    """A prompt counts once, however many choices it has."""

    prompts: Sequence[Generation]
    new: int = 0
    reasoning: int = 0

    @property
    def prompt(self) -> int:
        return sum(each.prompt_tokens for each in self.prompts)

    @property
    def cached(self) -> int:
        return sum(each.cached_tokens or 0 for each in self.prompts)

    def __str__(self) -> str:
        return f"prompt={self.prompt} cached={self.cached} new={self.new}"


class Reply(abc.ABC, Generic[G]):
    def __init__(self, request_id: str, model: str, body: G, usage: Usage, tokenizer: Tokenizer) -> None:
        self._id, self._model, self._created = request_id, model, int(time.time())
        self._body, self._usage, self._tokenizer = body, usage, tokenizer
        self._prepare()

    def events(self, pieces: Sequence[Piece]) -> str:
        events = []
        for piece in pieces:
            self._usage.new += piece.token_id is not None
            self._usage.reasoning += piece.output.reasoning_tokens if piece.output else 0
            events.append(self._events(piece))
        return "".join(events)

    def whole(self, pieces: Sequence[Piece]) -> str:
        """From the last piece of each choice."""
        outputs = [piece.output for piece in sorted(pieces, key=lambda piece: piece.index) if piece.output]
        self._usage.new = sum(len(output.token_ids) for output in outputs)
        self._usage.reasoning = sum(output.reasoning_tokens for output in outputs)
        return self._whole(outputs)

    @abc.abstractmethod
    def last_events(self, error: ApiError | None) -> str: ...

    @abc.abstractmethod
    def _prepare(self) -> None:
        """Sets up the dialect's own state."""

    @abc.abstractmethod
    def _events(self, piece: Piece) -> str: ...

    @abc.abstractmethod
    def _whole(self, outputs: Sequence[Output]) -> str: ...


def all_calls(output: Output) -> list[ToolCallDelta]:
    """What a stream's deltas join to, which includes a call that was cut short."""
    calls = [ToolCallDelta(i, call.id, call.name, call.arguments_json) for i, call in enumerate(output.tool_calls)]
    return [*calls, output.cut_call] if output.cut_call else calls
