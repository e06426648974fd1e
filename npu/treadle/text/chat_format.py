"""A model's way to chat, found from its files: the prompt for a conversation, and the form of the reply."""

import contextlib
import functools
import json
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from treadle.text.chat_template import ChatTemplate
from treadle.text.conversation import Conversation, Message
from treadle.text.replies import spellings
from treadle.text.replies.inference import Call, Spell, infer
from treadle.text.replies.probing import Probe, Style, effort_variables
from treadle.text.replies.syntax import TAG, CallSyntax, Framing, Part, ReplyForm
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizer_config import read_settings
from treadle_common.errors import UserError

_CUT_HERE = "TheAnswerGoesOnFromHere"
_NO_TOOLS = "this model's chat template has no syntax for tool calls; use a model that has, or give a --chat-template"


class ChatFormat:
    def __init__(
        self, folder: Path, file: Path | None, tokenizer: Tokenizer, eos_ids: Collection[int], for_tools: bool = False
    ) -> None:
        """`file` replaces the checkpoint's template. Some checkpoints have another one `for_tools`."""
        self._template, self._tokenizer = ChatTemplate(folder, file, for_tools), tokenizer
        self._probe = Probe(self._template, [name for i in eos_ids if (name := tokenizer.decode([i], True))])
        self._stated = None if file else read_settings(folder).values.get("response_template")

    def render(self, conversation: Conversation) -> tuple[str, ReplyForm]:
        tools, framing = conversation.callable_tools(), self._framing
        if (tools or conversation.has_calls) and not self._syntaxes:
            raise UserError(_NO_TOOLS)
        if (
            any(len(each.get("tool_calls", ())) > 1 for each in conversation.messages)
            and self._syntaxes[0].separator is None
        ):
            raise UserError("this model's chat template holds one tool call in a message; give each call its own")
        messages, effort = list(conversation.messages), conversation.reasoning_effort
        variables = {} if effort is None else effort_variables(effort)
        variables |= conversation.chat_template_kwargs or {}
        if conversation.continue_final_message:
            prompt, first = self._continuation(conversation, messages, variables)
        else:
            prompt = self._render(conversation, messages, True, variables)
            is_open = framing.reasoning_open and prompt.rstrip().endswith(framing.reasoning_open)
            first = Part.REASONING if is_open else Part.START
            if is_open and effort == "none":  # The template has no switch.
                prompt, first = prompt + framing.reasoning_close + framing.after_reasoning, Part.START
        # A close of several parts is the next message's header, with which every prompt ends.
        is_closed = TAG.fullmatch(framing.reasoning_close) and prompt.rstrip().endswith(framing.reasoning_close)
        may_reason = variables.get("enable_thinking", True) and not (is_closed or conversation.continue_final_message)
        syntaxes, must_call = self._syntaxes if conversation.tools else (), conversation.must_call
        first = Part.START if must_call and first is Part.TEXT else first
        return prompt, ReplyForm(
            framing,
            first,
            may_reason,
            syntaxes,
            tools,
            must_call,
            conversation.may_call_several,
            conversation.continue_final_message,
        )

    def _continuation(
        self, conversation: Conversation, messages: list[Message], variables: dict[str, Any]
    ) -> tuple[str, Part]:
        last, framing = messages[-1], self._framing
        key = "reasoning_content" if last.get("reasoning_content") and not last["content"] else "content"
        messages[-1] = {**last, key: last[key] + _CUT_HERE}
        prompt, found, _ = self._render(conversation, messages, False, variables).rpartition(_CUT_HERE)
        if not found:
            raise UserError(f"continue_final_message cannot work: the chat template leaves out the message's {key}")
        is_open = last[key].rfind(framing.reasoning_open) > last[key].rfind(framing.reasoning_close)
        return prompt, Part.REASONING if framing.reasoning_close and (is_open or key != "content") else Part.TEXT

    def _render(
        self, conversation: Conversation, messages: Sequence[Message], asks: bool, variables: dict[str, Any]
    ) -> str:
        style, tools = self._probe.style, conversation.tools or None
        if any(each["role"] == "system" for each in messages[1:]) and not self._probe.shows_late_system:
            messages = [messages[0], *({**m, "role": "user"} if m["role"] == "system" else m for m in messages[1:])]
        if len(joined := _users_joined(messages)) < len(messages) and not self._probe.takes_two_users:
            messages = joined
        try:
            messages = [(style or Style()).apply(each if style else self._written_out(each)) for each in messages]
            if tools and conversation.tool_choice == "none":
                with contextlib.suppress(UserError):  # Some templates cannot do without.
                    return self._template.render(messages, None, asks, variables)
            elif tools and not self._probe.shows_tools:
                listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
                example = self._spellings[0]([Call("tool_name", {"parameter": "value"})])
                messages = _told(
                    messages, f"You can call these tools:\n{listing}\n\nWrite a call like this:\n{example}"
                )
        except (TypeError, RecursionError) as error:
            raise UserError(f"the tools and the calls' arguments must be JSON: {error}") from error
        return self._template.render(messages, tools, asks, variables)

    def _written_out(self, message: Message) -> Message:
        """A template that renders no calls gets them as text."""
        if not (calls := [Call(**call["function"]) for call in message.get("tool_calls", ())]):
            return message
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": message["content"] + self._spellings[0](calls)}

    @functools.cached_property
    def _response_template(self) -> spellings.ResponseTemplate | None:
        if self._stated is None:
            return None
        try:
            template = spellings.ResponseTemplate(self._stated)
            template.framing(Framing())
            if spell := template.spelling():
                infer(spell)
        except (ValueError, TypeError, AttributeError, LookupError) as error:  # It may hold any JSON.
            logging.getLogger("treadle").warning("response_template is not used, and the chat template is: %s", error)
            return None
        return template

    @functools.cached_property
    def _framing(self) -> Framing:
        stated, probed = self._response_template, self._probe.framing
        return spellings.with_channels(stated.framing(probed) if stated else probed)

    @functools.cached_property
    def _spellings(self) -> list[Spell]:
        """The most trusted first."""
        if self._response_template and (stated := self._response_template.spelling()):
            return [stated]
        if self._probe.style:
            return [self._probe.spell]
        source = self._template.source
        knows_tools = self._probe.shows_tools or '"tool"' in source.replace("'", '"')
        described = spellings.DESCRIBED.items()
        named = [spell for marker, spell in described if marker in source]
        return named + [spell for marker, spell in described if knows_tools and self._has_token(marker)]

    @functools.cached_property
    def _syntaxes(self) -> tuple[CallSyntax, ...]:
        for spell in self._spellings:
            with contextlib.suppress(ValueError):
                return tuple(spellings.with_habits(infer(spell), self._framing, self._has_token))
        return ()

    def _has_token(self, text: str) -> bool:
        return any(self._tokenizer.token_bytes(i) == text.encode() for i in self._tokenizer.encode(text, False))


def _users_joined(messages: Sequence[Message]) -> list[Message]:
    joined = list(messages[:1])
    for message in messages[1:]:
        if message["role"] == joined[-1]["role"] == "user":
            joined[-1] = {**joined[-1], "content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def _told(messages: Sequence[Message], text: str) -> list[Message]:
    """With `text` at the end of the system message."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
