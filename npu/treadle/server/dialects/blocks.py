"""A reply that is a list of blocks: reasoning, text and calls. Its stream opens, fills and closes one at a time."""

import abc
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.runtime.outputs import Output, Piece
from treadle.server.dialects.replies import G, Reply, all_calls
from treadle.server.errors import ApiError

Event = dict[str, Any]
Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        """For a call, the JSON of its arguments."""
        return "".join(self.parts)


class BlocksReply(Reply[G]):
    def _prepare(self) -> None:
        self._blocks: list[Block] = []
        self._sent = 0
        """How many events."""

    def last_events(self, error: ApiError | None) -> str:
        return "".join(map(self._frame, self._failure(error))) if error else ""

    def _events(self, piece: Piece) -> str:
        return "".join(map(self._frame, self._advance(piece)))

    def _whole(self, outputs: Sequence[Output]) -> str:
        (output,) = outputs
        piece = Piece(0, output.text, output, reasoning=output.reasoning or "", tool_calls=all_calls(output))
        list(self._advance(piece))
        return json.dumps(self._object(output))

    def _frame(self, event: Event) -> str:
        self._sent += 1
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def _advance(self, piece: Piece) -> Iterator[Event]:
        if not self._sent:
            yield from self._start()
        calls = list(piece.tool_calls)
        while calls and not calls[0].id:  # The rest of the open call, which any text in the piece follows.
            yield from self._fill(calls.pop(0).arguments)
        texts: dict[Kind, str] = {"reasoning": piece.reasoning, "text": piece.text}
        for kind, text in texts.items():
            if text and not (self._blocks and self._blocks[-1].kind == kind):
                yield from self._next_block(kind)
            yield from self._fill(text)
        for call in calls:
            if call.id and call.name:
                yield from self._next_block("call", call.id, call.name)
            yield from self._fill(call.arguments)
        if output := piece.output:
            if not self._blocks:  # Clients read the first block without looking.
                yield from self._next_block("text")
            last = self._blocks[-1]
            last.is_cut = bool(output.cut_call) if last.kind == "call" else output.finish_reason == "length"
            yield from self._close(last)
            yield from self._end(output)

    def _next_block(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Event]:
        if self._blocks:
            yield from self._close(self._blocks[-1])
        self._blocks.append(Block(len(self._blocks), kind, call_id, name))
        yield from self._open(self._blocks[-1])

    def _fill(self, text: str) -> Iterator[Event]:
        if text:
            self._blocks[-1].parts.append(text)
            yield self._delta(self._blocks[-1], text)

    @abc.abstractmethod
    def _object(self, output: Output | None) -> dict[str, Any]:
        """The reply as it stands. Until there is an `output` it is under way."""

    @abc.abstractmethod
    def _start(self) -> Iterator[Event]: ...

    @abc.abstractmethod
    def _open(self, block: Block) -> Iterator[Event]: ...

    @abc.abstractmethod
    def _delta(self, block: Block, text: str) -> Event: ...

    @abc.abstractmethod
    def _close(self, block: Block) -> Iterator[Event]: ...

    @abc.abstractmethod
    def _end(self, output: Output) -> Iterator[Event]: ...

    @abc.abstractmethod
    def _failure(self, error: ApiError) -> Iterator[Event]: ...
