"""What a chat template gives away when it is shown probe messages: its markers, and how it spells calls."""

import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.text.chat_template import ChatTemplate
from treadle.text.conversation import Message
from treadle.text.replies import spellings
from treadle.text.replies.inference import (
    CALL_IDS,
    KEY,
    OTHER_KEY,
    OTHER_TOOL,
    PROBE,
    TOOL,
    Call,
    cut,
    shared,
    shared_start,
)
from treadle.text.replies.syntax import TAG, Framing, atoms

_QUESTION, _THOUGHT, _ANSWER = "ProbeQuestion", "ProbeThought", "ProbeAnswer"
_PROPERTIES = {key: {"type": "string", "description": "A value."} for key in (KEY, OTHER_KEY)}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [KEY]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in (TOOL, OTHER_TOOL)
]


def effort_variables(effort: str) -> dict[str, Any]:
    """A `reasoning_effort`, under the names by which templates know it."""
    is_on = effort != "none"
    return {"enable_thinking": is_on, "thinking": is_on} | ({"reasoning_effort": effort} if is_on else {})


@dataclass(frozen=True)
class Style:
    """The ways in which templates differ in what they want of a message."""

    short_ids: bool = False
    arguments_as_text: bool = False
    null_content: bool = False
    always_reasoning: bool = False
    null_if_empty: bool = False

    def apply(self, given: Message) -> dict[str, Any]:
        message, calls = dict(given), given.get("tool_calls")
        if self.always_reasoning and message["role"] == "assistant":
            message.setdefault("reasoning_content", "")
        if (thought := message.get("reasoning_content")) is not None:
            # Templates that call it `thinking` take a call's text for its reasoning, and refuse both.
            message = (
                dict.fromkeys(["reasoning", *["thinking"] * (not (calls and given["content"]))], thought) | message
            )
        if "tool_call_id" in message:
            message["tool_call_id"] = self._id(message["tool_call_id"])
        if calls:
            message["tool_calls"] = [self._call(call) for call in calls]
            if self.null_content or (self.null_if_empty and not message["content"]):
                message["content"] = None
        return message

    def _call(self, call: Message) -> dict[str, Any]:
        function = dict(call["function"])
        if self.arguments_as_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return {**call, "id": self._id(call["id"]), "function": function}

    def _id(self, given: str) -> str:
        is_kept = not self.short_ids or (len(given) == 9 and given.isalnum())
        return given if is_kept else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


class Probe:
    def __init__(self, template: ChatTemplate, end_names: Collection[str]) -> None:
        """`end_names` spell the tokens that end an answer."""
        self._template, self._end_names = template, end_names

    @functools.cached_property
    def style(self) -> Style | None:
        """The first in which the template renders a call, if it does in any."""
        for choices in itertools.product((False, True), repeat=4):
            if text := self._call_in(style := Style(*choices)):
                # Some templates put an empty message before the call, which their models do not.
                other = self._call_in(sparing := replace(style, null_if_empty=True))
                return sparing if other and len(TAG.findall(other)) < len(TAG.findall(text)) else style
        return None

    def _call_in(self, style: Style) -> str:
        """A reply of one call, or nothing if the template cannot render it in this style."""
        with contextlib.suppress(ValueError):
            text = self._render(style.apply(_message("", "", [PROBE], ["call_with_a_long_id"])))
            if "\\" not in cut(text, TOOL, KEY)[1] and f"{{'{KEY}" not in text:
                return text
        return ""

    @functools.cached_property
    def shows_tools(self) -> bool:
        with contextlib.suppress(ValueError):
            return OTHER_TOOL in self._template.render([{"role": "user", "content": _QUESTION}], _TOOLS)
        return False

    @functools.cached_property
    def shows_late_system(self) -> bool:
        late = [_message(_ANSWER), {"role": "system", "content": _THOUGHT}, {"role": "user", "content": "Go on."}]
        return _THOUGHT in self._tried(*late)

    @functools.cached_property
    def takes_two_users(self) -> bool:
        return _ANSWER in self._tried({"role": "user", "content": _ANSWER})

    @functools.cached_property
    def framing(self) -> Framing:
        prompt, plain = self._tried(), self._tried(_message(_ANSWER), is_thinking=False)
        with_text, with_call = self._tried(_message(_ANSWER, _THOUGHT)), self._tried(_message("", _THOUGHT, [PROBE]))
        start = end = blank = ""
        follows = [
            cut(text, _THOUGHT, mark)[:2]
            for text, mark in ((with_text, _ANSWER), (with_call, TOOL))
            if re.search(f"{_THOUGHT}.*{mark}", text, re.DOTALL)
        ]
        if follows:
            start, end = _reasoning_open(follows[0][0], prompt, plain), _reasoning_close([each[1] for each in follows])
        if not (start and end) or start == end:
            source = self._template.source
            start, end = next((pair for pair in spellings.REASONING if any(m in source for m in pair)), ("", ""))
        if _ANSWER not in plain:
            return Framing(start, end)
        before, after = cut(plain, _ANSWER)
        asking = self._tried(is_thinking=False)
        text_open = _without(before.removeprefix(asking), start, end) if before.startswith(asking) else ""
        if end and (gap := re.search(f"{_THOUGHT}.*{re.escape(end)}(\\s*)(.*){_ANSWER}", with_text, re.DOTALL)):
            blank, text_open = gap[1], gap[2]
        text_open *= bool(TAG.search(text_open))
        text_close = self._before_end(after).strip() if self._before_end(after) != after else ""
        if not text_close and text_open and (tag := TAG.match(after)) and tag[0] not in self._end_names:
            text_close = tag[0]
        return Framing(start, end, blank, (text_open,) * bool(text_open), (text_close,) * bool(text_close))

    def spell(self, calls: Sequence[Call]) -> str:
        """As the template does, without what stands round them."""
        text, framing = self._render(self._styled(_message("", "", calls))), self.framing
        text = _beyond(text, self._render(is_thinking=True))
        text = _without(text, framing.reasoning_open, framing.reasoning_close, *framing.text_opens)
        text = _without(text, *framing.text_closes)
        if (ended := self._before_end(text)) != text:
            return ended
        ending = self._tried(_message(_ANSWER)).partition(_ANSWER)[2]
        same_end = shared(*(reversed(atoms(each.rstrip())) for each in (text, ending)))
        return text.rstrip().removesuffix("".join(reversed(same_end)))

    def _styled(self, message: Message) -> Message:
        return (self.style or Style()).apply(message)

    def _render(self, *reply: Message, is_thinking: bool = True) -> str:
        """What follows the question: the reply or, without one, the prompt for it."""
        messages = [{"role": "user", "content": _QUESTION}, *reply]
        variables = effort_variables("high" if is_thinking else "none")
        return cut(self._template.render(messages, _TOOLS, not reply, variables), _QUESTION)[1]

    def _tried(self, *reply: Message, is_thinking: bool = True) -> str:
        with contextlib.suppress(ValueError):
            return self._render(*map(self._styled, reply), is_thinking=is_thinking)
        return ""

    def _before_end(self, text: str) -> str:
        return text[: min((text.index(name) for name in self._end_names if name in text), default=len(text))]


def _message(text: str, thought: str = "", calls: Sequence[Call] = (), ids: Sequence[str] = CALL_IDS) -> Message:
    listed = [{"id": i, "type": "function", "function": call._asdict()} for i, call in zip(ids, calls, strict=False)]
    optional = {"reasoning_content": thought, "tool_calls": listed}
    return {"role": "assistant", "content": text} | {key: value for key, value in optional.items() if value}


def _reasoning_open(before: str, prompt: str, plain: str) -> str:
    """The reply has it, or the prompt does, or a reply with no reasoning lacks it, or else every reply has it."""
    candidates = [_beyond(before, prompt), _beyond(prompt, before), _beyond(before, plain)]
    candidates += [atom for atom in atoms(before.rstrip())[-1:] if TAG.match(atom)]
    return next(filter(None, map(str.strip, candidates)), "")


def _reasoning_close(follows: Sequence[str]) -> str:
    """What comes after reasoning whether text or a call is next."""
    both = shared_start(*(text.strip() for text in follows)).strip() if len(follows) > 1 else ""
    first = TAG.match(follows[0].strip())
    return re.sub(r" \w+=$", "", both) or (first[0] if first else follows[0].strip())


def _beyond(text: str, other: str) -> str:
    return text[len(shared_start(text, other)) :]


def _without(text: str, *markers: str) -> str:
    for marker in markers:
        text = text.lstrip().removeprefix(marker)
    return text.lstrip()
