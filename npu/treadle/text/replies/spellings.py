"""Spellings of calls that no chat template renders: those that it only describes, and a `response_template`'s."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.text.replies.inference import Call, Spell
from treadle.text.replies.syntax import CallSyntax, Framing

_dumps = functools.partial(json.dumps, ensure_ascii=False)
_GROUP = re.compile(r"\(\?P<(\w+)>(?:\\.|\[(?:\\.|[^\]])*\]|[^()])*\)")


def _tagged_json(calls: Sequence[Call]) -> str:
    return "\n".join(f"<tool_call>\n{_dumps(call._asdict())}\n</tool_call>" for call in calls)


def _json_list(calls: Sequence[Call]) -> str:
    return "<|tool_call|>" + _dumps([call._asdict() for call in calls])


def _python_list(calls: Sequence[Call]) -> str:
    def keywords(call: Call) -> str:
        return ", ".join(f"{k}={_dumps(v) if isinstance(v, str) else repr(v)}" for k, v in call.arguments.items())

    return "[" + ", ".join(f"{call.name}({keywords(call)})" for call in calls) + "]"


def _tagged_python(calls: Sequence[Call]) -> str:
    return f"<|tool_call_start|>{_python_list(calls)}<|tool_call_end|>"


DESCRIBED: Mapping[str, Spell] = {
    "<|tool_call|>": _json_list,
    "<|tool_call_start|>": _tagged_python,
    "<|tool_list_start|>": _tagged_python,
    "<tool_call>": _tagged_json,
}
"""By a marker, in the template or the vocabulary, that gives the spelling away."""
REASONING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
"""For templates that leave reasoning out of past turns."""


def with_channels(framing: Framing) -> Framing:
    """A model that speaks in channels may announce a call, in a message of its own."""
    if framing.text_opens != ("<|channel|>final<|message|>",):
        return framing
    text_opens = (*framing.text_opens, "<|channel|>commentary<|message|>")
    return replace(framing, text_opens=text_opens, text_closes=(framing.reasoning_close,))


def with_habits(syntax: CallSyntax, framing: Framing, has_token: Callable[[str], bool]) -> list[CallSyntax]:
    """Some models also open a call in ways that their templates do not."""
    if syntax.opening == "to=functions." and syntax.after_name.startswith("<|channel|>"):
        openings = [f"<|channel|>{channel} to=functions." for channel in ("commentary", "analysis")]
        return [syntax, *(replace(syntax, opening=o, after_name=" <|constrain|>json<|message|>") for o in openings)]
    openings = [syntax.opening]
    if syntax.opening == '{"name": "':
        openings += ['{"type": "function", "name": "', *['<|python_tag|>{"name": "'] * has_token("<|python_tag|>")]
    elif syntax.opening.startswith("<|tool_call|>["):
        openings.append(syntax.opening.replace("|", ""))
    elif syntax.opening and framing.reasoning_close.endswith(syntax.opening):  # It is a message's header.
        openings.append("")
    return [replace(syntax, opening=opening) for opening in openings]


class ResponseTemplate:
    """transformers' description of a reply. What Treadle's forms cannot express raises ValueError."""

    def __init__(self, described: Any) -> None:
        fields = described.get("fields") if isinstance(described, dict) else None
        if not (isinstance(fields, dict) and all(isinstance(each, dict) for each in fields.values())):
            raise ValueError("its fields must be an object of objects")
        self._fields = fields

    def framing(self, probed: Framing) -> Framing:
        names = [name for name in ("reasoning_content", "thinking", "reasoning") if name in self._fields]
        if names:
            start, end = (_anchor(self._fields[names[0]], side).strip() for side in ("open", "close"))
            if not (start and end):
                raise ValueError(f"{names[0]} needs an open and a close")
            # The chat template may know of more that follows, such as the next message's header.
            end = probed.reasoning_close if probed.reasoning_close.startswith(end) else end
            probed = replace(probed, reasoning_open=start, reasoning_close=end)
        text_open = _anchor(self._fields.get("content", {}), "open").lstrip()
        return replace(probed, text_opens=(text_open,)) if text_open else probed

    def spelling(self) -> Spell | None:
        return self._spell if "tool_calls" in self._fields else None

    def _spell(self, calls: Sequence[Call]) -> str:
        field = self._fields["tool_calls"]
        if field.get("content") == "python-call-list":
            regions = [("", _python_list(calls))]
        elif field.get("transform_each"):
            regions = [("", _dumps([_object(field, call, "") for call in calls]))]
        elif len(calls) == 1 or field.get("repeats"):
            regions = [(call.name, _body(field, call)) for call in calls]
        else:
            raise ValueError("tool_calls does not repeat")
        return "\n".join(_anchor(field, "open", name=name) + body + _anchor(field, "close") for name, body in regions)


def _body(field: Mapping[str, Any], call: Call) -> str:
    kind, options = field.get("content"), field.get("content_args") or {}
    if kind == "xml-inline":
        values = {key: value if isinstance(value, str) else _dumps(value) for key, value in call.arguments.items()}
        return "".join(_example(options.get("tag_pattern", ""), key=key, value=value) for key, value in values.items())
    if kind != "json":
        raise ValueError(f"the content of tool_calls is {kind}")
    text = _dumps(call.arguments if "?P<" in field.get("open_pattern", "") else _object(field, call, "content."))
    text = re.sub(r'"(\w+)":', r"\1:", text) if options.get("unquoted_keys") else text
    return text.replace('"', options["string_delims"][0][0]) if options.get("string_delims") else text


def _object(field: Mapping[str, Any], call: Call, scope: str) -> dict[str, Any]:
    """The transform tells under which keys the name and the arguments stand."""
    function = (field.get("transform") or {}).get("function")
    keys = function if isinstance(function, dict) else {}
    return {keys.get(key, key).strip("{}").removeprefix(scope): value for key, value in call._asdict().items()}


def _anchor(field: Mapping[str, Any], side: str, **groups: str) -> str:
    if side not in field:
        return _example(field.get(f"{side}_pattern", ""), **groups)
    return str(field[side][0] if isinstance(field[side], list) else field[side])


def _example(regex: str, **groups: str) -> str:
    """A text that a regex of literals, white space and named groups matches."""
    parts = _GROUP.split(regex)
    for index, part in enumerate(parts):
        if index % 2 == 0:
            part = re.sub(r"\\[sn][*+?]?", "\n", part)
            if re.search(r"\\\w|[()\[|*+?]", re.sub(r"\\\W", "", part)):
                raise ValueError(f"the pattern {regex} has too many ways to match")
        elif part not in groups:
            raise ValueError(f"the pattern {regex} has the group {part}")
        parts[index] = groups[part] if index % 2 else re.sub(r"\\(\W)", r"\1", part)
    return "".join(parts)
