"""What a chat asks for, whichever way it came in: messages and tools as OpenAI spells them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle_common.errors import UserError

Message = Mapping[str, Any]

MOST_TOOLS = 512
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class Conversation:
    """Checks itself, and keeps its messages and tools in the form that chat templates expect.

    A message has a `role`, and `content` that is text or a list of text parts. An assistant's may have
    `reasoning_content`, and `tool_calls` whose arguments are a dict or JSON text. A tool's has a `tool_call_id`.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    """Each is `{"type": "function", "function": {"name": ..., "description": ..., "parameters": schema}}`."""
    tool_choice: str | Mapping[str, Any] = "auto"
    """`auto`, `none`, `required`, a tool's name, or `{"type": "function", "function": {"name": ...}}`."""
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    """More variables for the template, such as `enable_thinking`."""
    reasoning_effort: str | None = None
    """The template's variable of that name. It also switches thinking on or, with `none`, off."""
    continue_final_message: bool = False
    """The answer goes on from the last message's text, in place of starting a message."""

    def __post_init__(self) -> None:
        if not _is_list(self.messages) or not self.messages:
            raise UserError('a conversation is a list of one or more {"role": ..., "content": ...} messages')
        object.__setattr__(self, "messages", _messages(self.messages))
        object.__setattr__(self, "tool_choice", self.tool_choice or "auto")
        object.__setattr__(self, "tools", _tools(self.tools or ()))
        if not isinstance(variables := self.chat_template_kwargs or {}, Mapping):
            raise UserError(f"chat_template_kwargs must be a dict, not {type(variables).__name__}")
        if taken := [name for name in variables if name in _OWN_VARIABLES or not isinstance(name, str)]:
            raise UserError(f"chat_template_kwargs cannot set {taken[0]!r}; leave it out")
        if not isinstance(self.reasoning_effort, str | None):
            raise UserError(f"reasoning_effort must be text such as 'low', not {self.reasoning_effort!r}")
        if self.continue_final_message and self.messages[-1].get("tool_calls"):
            raise UserError("continue_final_message cannot go on from a message that has tool_calls")
        if not self.callable_tools() and self.must_call:
            raise UserError("tool_choice asks for a call, and there are no tools; give some, or use auto")

    @property
    def has_calls(self) -> bool:
        return any("tool_calls" in message for message in self.messages)

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        """A choice of one tool asks for one call."""
        return self.parallel_tool_calls and self.tool_choice in ("auto", "required")

    def callable_tools(self) -> dict[str, dict[str, Any]]:
        """The schema of the arguments, by name, of each tool that `tool_choice` allows."""
        functions = (tool["function"] for tool in self.tools or ())
        schemas = {function["name"]: function["parameters"] for function in functions}
        if self.tool_choice in ("auto", "required", "none"):
            return {} if self.tool_choice == "none" else schemas
        name: Any = self.tool_choice
        if isinstance(name, Mapping) and isinstance(name.get("function"), Mapping):
            name = name["function"].get("name")
        if not isinstance(name, str) or name not in schemas:
            raise UserError(f"tool_choice must be auto, none, required or one of the tools, not {name!r:.200}")
        return {name: schemas[name]}


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _messages(given: Sequence[Any]) -> list[dict[str, Any]]:
    messages, names = [], dict[str, str]()
    for number, each in enumerate(given, 1):
        where = f"message {number}"
        if not (isinstance(each, Mapping) and isinstance(each.get("role"), str)) or (
            each.get("content") is None and each["role"] != "assistant"
        ):
            raise UserError(f'a conversation is a list of {{"role": ..., "content": ...}} messages, unlike {where}')
        message = {key: value for key, value in each.items() if value is not None}
        message["role"] = "system" if message["role"] == "developer" else message["role"]
        message["content"] = _text(message.get("content", ""), where)
        if calls := message.pop("tool_calls", None):
            if not _is_list(calls):
                raise UserError(f"the tool_calls of {where} must be a list")
            message["tool_calls"] = [_call(call, f"call{number}n{i}", where) for i, call in enumerate(calls)]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if not isinstance(call_id := message.get("tool_call_id", ""), str):
            raise UserError(f"the tool_call_id of {where} must be text")
        if call_id in names:  # Some templates name the tool, and not the call.
            message.setdefault("name", names[call_id])
        messages.append(message)
    return messages


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not _is_list(content) or not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        raise UserError(f'the content of {where} must be text, or parts of the form {{"type": "text", "text": ...}}')
    return "\n".join(part["text"] for part in content)


def _function(entry: Any, what: str) -> dict[str, Any]:
    function = entry.get("function") if isinstance(entry, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise UserError(f'{what} must have the form {{"type": "function", "function": {{"name": ...}}}}')
    return {key: value for key, value in function.items() if value is not None}


def _call(call: Any, default_id: str, where: str) -> dict[str, Any]:
    function = _function(call, f"each tool call of {where}")
    if isinstance(arguments := function.get("arguments") or {}, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise UserError(f"the arguments of a tool call in {where} are not JSON: {error}") from error
    if not isinstance(arguments, Mapping):
        raise UserError(f"the arguments of a tool call in {where} must be a JSON object")
    function = {"name": function["name"], "arguments": dict(arguments)}
    return {"id": str(call.get("id") or default_id), "type": "function", "function": function}


def _tools(given: Any) -> list[dict[str, Any]]:
    if not _is_list(given):
        raise UserError(f"tools must be a list, not {type(given).__name__}")
    if len(given) > MOST_TOOLS:
        raise UserError(f"there are {len(given)} tools, and the limit is {MOST_TOOLS}")
    functions: dict[str, dict[str, Any]] = {}
    for number, tool in enumerate(given, 1):
        function = _function(tool, f"tool {number}")
        if not _TOOL_NAME.fullmatch(name := function["name"]):
            raise UserError(f"the name of tool {number} must be up to 128 letters, digits and _-.:/, not {name!r:.200}")
        if name in functions:
            raise UserError(f"two tools are named {name}; give each a name of its own")
        function.setdefault("description", "")
        schema = function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise UserError(f"the parameters of the tool {name} must be the JSON schema of an object")
        functions[name] = function
    return [{"type": "function", "function": function} for function in functions.values()]
