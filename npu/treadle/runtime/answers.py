"""From an answer's tokens to its pieces and its output: text and, in a chat, reasoning and tool calls."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.config.sampling import Sampling
from treadle.runtime.outputs import ToolCall, ToolCallDelta
from treadle.text import schemas
from treadle.text.replies.calls import Kind
from treadle.text.replies.reader import ReplyReader
from treadle.text.replies.syntax import Part, ReplyForm
from treadle.text.stream import Stops, TextStream
from treadle.text.tokenizer import Tokenizer


@dataclass
class News:
    """What one token added."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


class _Json:
    """Passes text on as it comes, unless its schema has a set, whose repeats can go only once it is whole."""

    def __init__(self, schema: Mapping[str, Any] | None) -> None:
        self._schema, self._held = dict(schema) if schema and schemas.has_sets(schema) else None, ""

    def push(self, text: str, is_last: bool) -> str:
        if self._schema is None:
            return text
        self._held += text
        return schemas.without_repeats(self._held, self._schema) if is_last else ""


class Answer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        sampling: Sampling,
        form: ReplyForm | None,
        tools: Mapping[str, Mapping[str, Any]],
    ) -> None:
        """Without a `form`, all is text. `tools` are the schemas as the user gave them."""
        self._tokenizer, self._form, self._tools = tokenizer, form, tools
        self._skips_special = sampling.skip_special_tokens
        self._stream = TextStream(tokenizer, prompt, keep_special=bool(form) or not self._skips_special)
        self._reader = form and ReplyReader(form, self._hear)
        self._stops, self._json, self._arguments = Stops(sampling.stop), _Json(sampling.json_schema), _Json(None)
        self._hidden: set[str] = set()  # The special tokens that have come. The reader needs to see them.
        self._news, self._texts, self._thoughts, self._thought_tokens = News(), list[str](), list[str](), 0
        self._calls: list[ToolCall] = []
        self._call: ToolCallDelta | None = None  # All so far of the one under way.

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def has_called(self) -> bool:
        return bool(self._calls) and not self._call

    def push(self, token_ids: Sequence[int], is_last: bool) -> News:
        text = self._stream.push(token_ids, is_last)
        self._news = news = News("" if self._reader else text)
        if self._reader:
            if (
                self._skips_special
                and (name := self._tokenizer.decode(token_ids, True))
                and self._tokenizer.special_id(name)
            ):
                self._hidden.add(name)
            self._thought_tokens += len(token_ids) * (self._reader.part is Part.REASONING)
            self._reader.push(text, is_last)
            if is_last and self._call:
                self._extend_call(self._arguments.push("", is_last))
        news.text = self._json.push(self._stops.push(news.text, is_last), is_last or bool(self.stop_string))
        self._texts.append(news.text)
        self._thoughts.append(news.reasoning)
        return news

    def whole(self) -> dict[str, Any]:
        """Its fields of `Output`."""
        return {
            "text": "".join(self._texts),
            "reasoning": "".join(self._thoughts) or None,
            "reasoning_tokens": self._thought_tokens,
            "tool_calls": self._calls,
            "cut_call": self._call,
            "stop_string": self.stop_string,
        }

    def _hear(self, kind: Kind, text: str) -> None:
        if kind == "name":
            self._call = ToolCallDelta(len(self._calls), f"call_{secrets.token_hex(12)}", text, "")
            self._arguments = _Json(self._tools[text])
            self._news.tool_calls.append(self._call)
        elif kind == "arguments":
            self._extend_call(self._arguments.push(text, False))
        elif kind == "called":
            call = self._extend_call(self._arguments.push("", True))
            self._calls.append(ToolCall(call.id or "", text, json.loads(call.arguments), call.arguments))
            self._call = None
        else:
            for name in () if kind == "text" and self._form and self._form.is_held else self._hidden:
                text = text.replace(name, "")
            setattr(self._news, kind, getattr(self._news, kind) + text)

    def _extend_call(self, text: str) -> ToolCallDelta:
        assert self._call
        self._call, deltas = replace(self._call, arguments=self._call.arguments + text), self._news.tool_calls
        if deltas and deltas[-1].index == self._call.index:
            deltas[-1] = replace(deltas[-1], arguments=deltas[-1].arguments + text)
        elif text:
            deltas.append(ToolCallDelta(self._call.index, None, None, text))
        return self._call
