"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from treadle.runtime.outputs import Output
from treadle.server import config
from treadle.server.dialects.blocks import Block, BlocksReply, Event
from treadle.server.dialects.bodies import (
    Conversing,
    Generate,
    Schema,
    Stops,
    function_call,
    function_choice,
    function_tool,
)
from treadle.server.dialects.fields import Count, Object, Text, any_value
from treadle.server.errors import ApiError
from treadle.text.conversation import Conversation

_EFFORTS = {"low": 0, "medium": 2048, "high": 16_384}
"""The least thinking budget that counts as each."""


class TextBlock(Object):
    harmless = any_value("citations", "parsed_output")
    type: Literal["text"]
    text: str


class ThinkingBlock(Object):
    harmless = any_value("signature", "data")  # What is redacted is another server's, of no use to this model.
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Object):
    harmless = {"caller": ({"type": "direct"},)}
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Object):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = ""
    is_error: bool = False


class Message(Object):
    role: Literal["user", "assistant", "system"]
    content: list[Annotated[TextBlock | ThinkingBlock | ToolUse | ToolResult, Field(discriminator="type")]] = Field(
        fail_fast=True
    )

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _list_of_blocks(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @pydantic.model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        for block in self.content:
            if block.type != "text" and self.role != ("user" if block.type == "tool_result" else "assistant"):
                raise ValueError(f"a {block.type} block cannot stand in a message of the {self.role}")
        return self

    def for_template(self) -> Iterator[dict[str, Any]]:
        """Each result of a tool is a message of its own."""
        results = [block for block in self.content if isinstance(block, ToolResult)]
        for each in results:
            yield {
                "role": "tool",
                "tool_call_id": each.tool_use_id,
                "content": "Error: " * each.is_error + each.content,
            }
        texts = [block.text for block in self.content if isinstance(block, TextBlock)]
        thoughts = [block.thinking for block in self.content if isinstance(block, ThinkingBlock)]
        calls = [function_call(each.id, each.name, each.input) for each in self.content if isinstance(each, ToolUse)]
        if texts or not results:
            reasoning = "\n".join(thoughts) or None
            yield {"role": self.role, "content": "\n".join(texts), "reasoning_content": reasoning, "tool_calls": calls}


class Tool(Object):
    harmless = any_value("strict", "defer_loading", "eager_input_streaming") | {"allowed_callers": (["direct"],)}
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]


class ToolChoice(Object):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @pydantic.model_validator(mode="after")
    def _name_fits_type(self) -> "ToolChoice":
        if (self.type == "tool") != bool(self.name):
            raise ValueError("the type tool and the field name go together")
        return self

    def for_template(self) -> str | dict[str, Any]:
        return function_choice(self.name) if self.name else "required" if self.type == "any" else self.type


class Thinking(Object):
    harmless = any_value("display")
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count = _EFFORTS["medium"]

    def effort(self) -> str:
        reached = [effort for effort, least in _EFFORTS.items() if self.budget_tokens >= least]
        return "none" if self.type == "disabled" else reached[-1]


class Format(Object):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Object):
    effort: str | None = None
    format: Format | None = None


class MessagesPrompt(Conversing):
    """The fields that shape the prompt, which /v1/messages/count_tokens takes too."""

    harmless = {"context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]})}
    messages: list[Message] = Field(min_length=1, max_length=config.MAX_MESSAGES, fail_fast=True)
    system: Text = ""
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()

    def conversation(self) -> Conversation:
        messages = [each for message in self.messages for each in message.for_template()]
        effort = self.thinking.effort() if self.thinking else None
        return Conversation(
            [{"role": "system", "content": self.system}, *messages] if self.system else messages,
            tools=[function_tool(tool.name, tool.description, tool.input_schema) for tool in self.tools],
            tool_choice=self.tool_choice.for_template(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=effort if effort == "none" else self.output_config.effort or effort,
            continue_final_message=self.messages[-1].role == "assistant",
        )


class Messages(Generate, MessagesPrompt):
    harmless = Generate.harmless | MessagesPrompt.harmless | any_value("inference_geo", "speed")
    max_tokens: Count
    stop: Stops = Field([], alias="stop_sequences")

    def asked_tokens(self) -> int | None:
        return self.max_tokens

    def answer_schema(self) -> Schema | None:
        stated = self.output_config.format
        return Schema("output_config.format", stated.definition, strict=True) if stated else None

    def overflow(self, tokens: int | None, context: int) -> str:
        return f"prompt is too long: {tokens} tokens > {context - 1} maximum" if tokens else "prompt is too long"


_SIGNATURE = "unsigned"  # Clients leave a thinking block without one out of the next request.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlocksReply[Messages]):
    def _object(self, output: Output | None) -> dict[str, Any]:
        usage = self._usage
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            # Half a call has no object for its input.
            "content": [_content(block) for block in self._blocks if not (block.kind == "call" and block.is_cut)],
            "stop_reason": output and self._stop_reason(output),
            "stop_sequence": output and output.stop_string,
            "usage": {
                "input_tokens": usage.prompt - usage.cached,
                "cache_read_input_tokens": usage.cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": usage.new,
            },
        }

    def _stop_reason(self, output: Output) -> str:
        if output.finish_reason == "length":
            return "max_tokens" if self._usage.new == self._body.max_tokens else "model_context_window_exceeded"
        if output.finish_reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if output.stop_string else "end_turn"

    def _start(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._object(None)}

    def _open(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _delta(self, block: Block, text: str) -> Event:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _close(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, output: Output) -> Iterator[Event]:
        message = self._object(output)
        delta = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        yield {"type": "message_stop"}

    def _failure(self, error: ApiError) -> Iterator[Event]:
        yield error.for_anthropic()


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.parts else ""}
    return {"type": "text", "text": block.text}
