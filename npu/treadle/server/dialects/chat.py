"""OpenAI's /v1/chat/completions. The runtime spells messages and tools as it does."""

import json
from collections.abc import Sequence
from typing import Any, Literal

import pydantic
from pydantic import Field

from treadle.engine.sampling.logprobs import Logprob
from treadle.runtime.outputs import Output, Piece, ToolCallDelta
from treadle.server import config
from treadle.server.dialects.bodies import Conversing, function_call
from treadle.server.dialects.choices import Choices, ChoicesReply, TopCount
from treadle.server.dialects.fields import Object, Text, any_value
from treadle.server.dialects.replies import all_calls
from treadle.server.errors import ApiError
from treadle.text.conversation import Conversation


class Message(Object):
    # The openai package adds `parsed` to a reply that it has parsed, and sends it back with the conversation.
    harmless = any_value("annotations", "parsed") | {"type": ("text",)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @pydantic.model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("only an assistant's message has tool_calls or reasoning_content")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return {name: value for name, value in self if value} | {"role": role, "content": self.content}


class Tool(Object):
    type: Literal["function"] = "function"
    function: dict[str, Any]


class ChatPrompt(Conversing):
    """The fields that shape the prompt, which /tokenize takes too."""

    messages: list[Message] = Field([], min_length=1, max_length=config.MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @pydantic.model_validator(mode="after")
    def _asks_for_an_answer(self) -> "ChatPrompt":
        if self.add_generation_prompt == self.continue_final_message:
            problem = "add_generation_prompt must be the opposite of continue_final_message; leave it out"
            raise ApiError(problem, "add_generation_prompt")
        return self

    def conversation(self) -> Conversation:
        return Conversation(
            [message.for_template() for message in self.messages],
            tools=[dict(tool) for tool in self.tools],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
        )


class Chat(Choices, ChatPrompt):
    harmless = Choices.harmless | {
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }
    messages: list[Message] = Field(min_length=1, max_length=config.MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


class ChatReply(ChoicesReply[Chat]):
    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _delta(self, piece: Piece) -> str:
        fields = [] if piece.index in self._started else ['"role":"assistant"']
        # An answer of calls alone has no content, so its deltas must not join to an empty one.
        if piece.text or not self._body.tools or (piece.output and not all_calls(piece.output)):
            fields.append(f'"content":{json.dumps(piece.text)}')
        if piece.reasoning:
            fields.append(f'"reasoning_content":{json.dumps(piece.reasoning)}')
        if piece.tool_calls:
            fields.append(f'"tool_calls":{json.dumps([{"index": c.index} | _call(c) for c in piece.tool_calls])}')
        return f'"delta":{{{",".join(fields)}}}'

    def _content(self, output: Output) -> str:
        message: dict[str, Any] = {"role": "assistant", "content": output.text, "refusal": None}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        if calls := all_calls(output):
            message |= {"content": output.text or None, "tool_calls": [*map(_call, calls)]}
        return f'"message":{json.dumps(message)}'

    def _logprobs(self, scores: Sequence[Logprob]) -> str:
        entries = (
            self._entry(score.token_id, score.logprob) | {"top_logprobs": [self._entry(*each) for each in score.top]}
            for score in scores
        )
        return f'{{"content":[{",".join(map(json.dumps, entries))}],"refusal":null}}'

    def _entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        text, raw = self._spelling(token_id)
        return {"token": text, "logprob": logprob, "bytes": list(raw)}


def _call(delta: ToolCallDelta) -> dict[str, Any]:
    if delta.id and delta.name:
        return function_call(delta.id, delta.name, delta.arguments)
    return {"function": {"arguments": delta.arguments}}
