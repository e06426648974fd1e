"""OpenAI's /v1/responses. Nothing is stored, so each request holds its whole conversation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from treadle.runtime.outputs import Output
from treadle.server import config
from treadle.server.dialects.blocks import Block, BlocksReply, Event
from treadle.server.dialects.bodies import Conversing, Generate, Schema, function_call, function_choice, function_tool
from treadle.server.dialects.fields import Count, Object, Text, any_value
from treadle.server.errors import ApiError
from treadle.text.conversation import Conversation


def _full_name(namespace: str | None, name: str) -> str:
    """Models know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class _Item(Object):
    harmless = any_value("id", "status", "phase", "parsed_arguments") | {"caller": ({"type": "direct"},)}


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class Thought(Object):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


class ReasoningItem(_Item):
    harmless = _Item.harmless | any_value("encrypted_content")  # Another server's, of no use to this model.
    type: Literal["reasoning"]
    content: list[Thought] = Field([], fail_fast=True)
    summary: list[Thought] = Field([], fail_fast=True)


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class ResultItem(_Item):
    harmless = _Item.harmless | any_value("name", "namespace")
    type: Literal["function_call_output"]
    call_id: str
    output: Text


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    pydantic.BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class Function(Object):
    harmless = any_value("defer_loading", "output_schema") | {"allowed_callers": (["direct"],)}
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = True
    """Only repeated in the reply. Arguments always fit their schema."""


class Namespace(Object):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Function] = Field(fail_fast=True)


class OfflineSearch(Object):
    """Codex always lists it. It may search only what the server has cached of the web, which is nothing."""

    type: Literal["web_search"]
    external_web_access: bool = True

    @pydantic.model_validator(mode="after")
    def _is_offline(self) -> "OfflineSearch":
        if self.external_web_access:
            raise ValueError("this server runs no tools of its own; leave it out")
        return self


class FunctionChoice(Object):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class Reasoning(Object):
    harmless = any_value("summary", "generate_summary") | {"context": ("auto",)}
    effort: str | None = None


class Format(Object):
    harmless = any_value("name", "description")
    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False

    @pydantic.model_validator(mode="after")
    def _schema_fits_type(self) -> "Format":
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("the type json_schema and the field schema go together")
        return self


class TextOptions(Object):
    harmless = {"verbosity": ("medium",)}
    format: Format = Format(type="text")


class Responses(Generate, Conversing):
    harmless = Generate.harmless | {
        **any_value("client_metadata", "max_tool_calls"),  # The second counts only the server's own tools.
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "stream_options": ({}, {"include_obfuscation": False}, {"include_usage": True}),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    prompt_param = "input"
    input: list[Item] = Field(min_length=1, max_length=config.MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Annotated[Function | Namespace | OfflineSearch, Field(discriminator="type")]] = Field(
        [], fail_fast=True
    )
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    metadata: dict[str, Any] = {}
    previous_response_id: None = None

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _list_of_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @pydantic.field_validator("previous_response_id", mode="before")
    @classmethod
    def _nothing_is_stored(cls, given: Any) -> None:
        raise ValueError("this server stores no responses; send the whole conversation as input")

    def asked_tokens(self) -> int | None:
        return self.max_output_tokens

    def answer_schema(self) -> Schema | None:
        if (stated := self.text.format).definition is not None:
            return Schema("text.format", stated.definition, stated.strict)
        return Schema("text.format", {"type": "object"}) if stated.type == "json_object" else None

    def overflow(self, tokens: int | None, context: int) -> str:
        return "Your input exceeds the context window of this model"

    def functions(self) -> Iterator[tuple[str | None, Function]]:
        """Each with its namespace."""
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from ((tool.name, function) for function in tool.tools)
            elif isinstance(tool, Function):
                yield None, tool

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        return Conversation(
            self._messages(),
            tools=[function_tool(_full_name(at, f.name), f.description, f.parameters) for at, f in self.functions()],
            tool_choice=choice
            if isinstance(choice, str)
            else function_choice(_full_name(choice.namespace, choice.name)),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )

    def _messages(self) -> list[dict[str, Any]]:
        """Templates expect one system message at the start, and one message for each of the assistant's turns."""
        system = [self.instructions] if self.instructions else []
        messages: list[dict[str, Any]] = []
        for item in self.input:
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif not isinstance(item, MessageItem) or item.role == "assistant":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "tool_calls": []})
                _add_to_turn(messages[-1], item)
            elif item.role == "user" or messages:
                messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
            else:
                system.append(item.content)
        return [{"role": "system", "content": "\n\n".join(system)}] * bool(system) + messages


def _add_to_turn(turn: dict[str, Any], item: MessageItem | ReasoningItem | CallItem) -> None:
    if isinstance(item, CallItem):
        turn["tool_calls"].append(function_call(item.call_id, _full_name(item.namespace, item.name), item.arguments))
    elif isinstance(item, MessageItem):
        turn["content"].append({"type": "text", "text": item.content})
    elif thoughts := item.content or item.summary:
        turn["reasoning_content"] = turn.get("reasoning_content", "") + "\n".join(each.text for each in thoughts)


_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponsesReply(BlocksReply[Responses]):
    def _frame(self, event: Event) -> str:
        return super()._frame(event | {"sequence_number": self._sent})

    def _object(self, output: Output | None) -> dict[str, Any]:
        body, usage, sampling = self._body, self._usage, self._usage.prompts[0].sampling
        is_cut = output and output.finish_reason == "length"
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.new,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.new,
        }
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"}
        repeated |= {"reasoning", "tool_choice", "tools"}
        return body.model_dump(include=repeated) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": "incomplete" if is_cut else "completed" if output else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "output": [self._item(block, is_done=True) for block in self._blocks] if output else [],
            "usage": counts if output else None,
        }

    def _item(self, block: Block, is_done: bool) -> dict[str, Any]:
        status = "incomplete" if block.is_cut else "completed" if is_done else "in_progress"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            names = {_full_name(at, function.name): (at, function.name) for at, function in self._body.functions()}
            namespace, name = names[block.name]
            call = {"type": "function_call", "call_id": block.call_id, "name": name, "arguments": block.text}
            return item | call | ({"namespace": namespace} if namespace else {})
        content = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _event(self, kind: str, block: Block, **fields: Any) -> Event:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{kind}"} | place | fields | ({"logprobs": []} if "output_text" in kind else {})

    def _start(self) -> Iterator[Event]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._object(None)}

    def _open(self, block: Block) -> Iterator[Event]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, False)}
        if block.kind != "call":
            yield self._event("content_part.added", block, part=_part(block))

    def _delta(self, block: Block, text: str) -> Event:
        return self._event(f"{_STEMS[block.kind]}.delta", block, delta=text)

    def _close(self, block: Block) -> Iterator[Event]:
        item, done = self._item(block, is_done=True), f"{_STEMS[block.kind]}.done"
        if block.kind == "call":
            yield self._event(done, block, name=item["name"], arguments=block.text)
        else:
            yield self._event(done, block, text=block.text)
            yield self._event("content_part.done", block, part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _end(self, output: Output) -> Iterator[Event]:
        response = self._object(output)
        yield {"type": f"response.{response['status']}", "response": response}

    def _failure(self, error: ApiError) -> Iterator[Event]:
        """The openai package raises at the first event, and Codex reads the second."""
        problem = error.for_openai()["error"]
        yield {**problem, "type": "error", "error": problem}
        problem = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": problem["message"]}
        yield {"type": "response.failed", "response": self._object(None) | {"status": "failed", "error": problem}}


def _part(block: Block) -> dict[str, Any]:
    part: dict[str, Any] = {"type": _STEMS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
