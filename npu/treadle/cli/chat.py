"""`treadle chat`"""

import contextlib
import dataclasses
import json
import logging
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle.cli.console import QUOTES, Keyboard, Printer
from treadle.cli.loading import load
from treadle.config.options import Options
from treadle.config.sampling import Sampling
from treadle.runtime.settings import resolve
from treadle.text.conversation import Conversation, Message
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import Given, flag, parse

if TYPE_CHECKING:
    from treadle.runtime.runtime import Runtime

_log = logging.getLogger("treadle")

_COMMAND = re.compile(r"/(?:(help|\?|clear|show|exit|bye)|(system|set)(?:\s+(.*))?)", re.DOTALL | re.IGNORECASE)
_LIKE_A_COMMAND = re.compile(r"/\w+(\s.*)?", re.DOTALL)  # A path, such as /etc/hosts, is not.
_HELP = '''\
/clear            Start a new conversation.
/system [TEXT]    Set the system message, or remove it.
/set NAME VALUE   Change a sampling flag or reasoning-effort, as in /set temperature 0.7
/show             Show the model, the settings and how full the context is.
/help, /?         Show this list.
/exit, /bye       Leave, as Ctrl-D does.
"""               Begins and ends a message of several lines.
Ctrl-C cuts an answer short, or clears the line. The arrows and Ctrl-R find earlier lines.'''


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The flags that /set changes."""

    reasoning_effort: str | None = flag("How hard a reasoning model thinks, such as none or high.", default=None)
    sampling: Given[Sampling]


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Answers each line of standard input, and remembers the conversation. /help lists the commands.

    Unless --max-new-tokens is given, an answer may fill the context.
    """

    system: str | None = flag("The system message.", default=None)
    history: bool = flag("Keep the lines typed at a terminal for later chats.", default=True)
    tuning: Tuning
    model: Options


def run(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "treadle chat --model NAME_OR_FOLDER [flags]")
    settings = resolve(flags.model, uses=["sampling", "chat"])
    _tuned(settings.sampling, flags.tuning)  # A mistake need not wait for the model.
    runtime = load(settings)
    is_terminal = sys.stdin.isatty()
    survives_ctrl_c = is_terminal and not runtime.executor  # With several ranks, the launcher is stopping them.
    chat, keyboard = Chat(runtime, flags), Keyboard(flags.history, survives_ctrl_c)
    if is_terminal:
        _log.info("type a message, or /help")
    for text, is_quoted in keyboard.entries():
        try:
            if "\0" in text:
                raise UserError("it has NUL characters, as UTF-16 does; give UTF-8")
            if not is_quoted and (match := _COMMAND.fullmatch(text)):
                if (name := (match[1] or match[2]).lower()) in ("exit", "bye"):
                    break
                chat.obey(name, match[3] or "")
            elif is_terminal and not is_quoted and _LIKE_A_COMMAND.fullmatch(text):  # A pipe's reader awaits an answer.
                raise UserError(f"{text[:100]} is not a command; /help lists them, and {QUOTES} sends it as a message")
            elif text:
                chat.answer(text)
        except UserError as error:
            if not is_terminal:
                raise UserError(f"stdin, line {keyboard.line_number}: {error}") from None
            _log.error("error: %s", error)
        except KeyboardInterrupt:
            if not survives_ctrl_c:
                raise


def _tuned(sampling: Sampling, tuning: Tuning) -> Sampling:
    if "logprobs" in tuning.sampling:
        raise UserError("a chat prints no logprobs; use `treadle generate --chat --json --logprobs N`")
    return dataclasses.replace(sampling, **tuning.sampling)


class Chat:
    def __init__(self, runtime: "Runtime", flags: Flags) -> None:
        self._runtime, self._system, self._effort = runtime, flags.system, flags.tuning.reasoning_effort
        self._turns: list[Message] = []
        sampling = runtime.sampling
        if "max_new_tokens" not in (*runtime.sampling_defaults, *runtime.settings.recipe_sampling):
            sampling = dataclasses.replace(sampling, max_new_tokens=runtime.prompts.context)
        self._sampling = _tuned(sampling, flags.tuning)
        self._count([{"role": "user", "content": "Hello"}])  # A model that cannot chat says so now.

    def answer(self, text: str) -> None:
        """An answer that is interrupted is remembered as far as it came."""
        turns = self._fit([*self._turns, {"role": "user", "content": text}])
        requests = self._runtime.requests([self._conversation(turns)], self._sampling)
        printer, pieces = Printer(), []
        try:
            with contextlib.closing(self._runtime.stream(requests)) as stream:
                for piece in stream:
                    pieces.append(piece)
                    printer.write(piece)
        finally:
            if pieces:
                reply = {"role": "assistant", "content": "".join(piece.text for piece in pieces)}
                self._turns = [*turns, reply | {"reasoning_content": "".join(p.reasoning for p in pieces) or None}]
            printer.end_answer()
        if (output := pieces[-1].output) and output.finish_reason == "length":
            count = len(output.token_ids)
            cause = "by --max-new-tokens" if count == self._sampling.max_new_tokens else "since the context is full"
            _log.warning("the answer was cut at %d tokens %s", count, cause)

    def obey(self, name: str, argument: str) -> None:
        match name:
            case "help" | "?":
                print(_HELP, flush=True)
            case "clear":
                self._turns = []
                _log.info("the conversation is cleared")
            case "system":
                self._system = argument or None
                _log.info("the system message is %s", "set" if argument else "removed")
            case "set":
                self._set(argument)
            case "show":
                self._show()

    def _set(self, argument: str) -> None:
        if not (match := re.fullmatch(r"(?:--)?([\w-]+)(?:\s*=\s*|\s+)(.+)", argument, re.DOTALL)):
            raise UserError("/set takes a name and a value, as in /set temperature 0.7")
        if (name := match[1].lower().replace("-", "_")) not in ("reasoning_effort", *vars(self._sampling)):
            raise UserError(
                f"/set knows no {match[1]:.100}; it takes reasoning_effort, {', '.join(vars(self._sampling))}"
            )
        tuning, _ = parse(Tuning, [f"--{name}={match[2]}"])
        self._sampling, self._effort = _tuned(self._sampling, tuning), tuning.reasoning_effort or self._effort
        _log.info("%s is set", name)

    def _show(self) -> None:
        used = self._count(self._turns) if self._turns else 0
        shown = {"model": self._runtime.source.name, "system": self._system, "reasoning_effort": self._effort}
        stated = {k: v for k, v in vars(self._sampling).items() if k == "temperature" or v != getattr(Sampling, k)}
        for name, value in (shown | stated).items():
            if value is not None:
                print(f"{name}: {value if isinstance(value, str) else json.dumps(value)}")
        print(f"context: {used} of {self._runtime.prompts.context} tokens", flush=True)

    def _conversation(self, turns: list[Message]) -> Conversation:
        opening = [] if self._system is None else [{"role": "system", "content": self._system}]
        return Conversation([*opening, *turns], reasoning_effort=self._effort)

    def _count(self, turns: list[Message]) -> int:
        return len(self._runtime.prompts.chat(self._conversation(turns)))

    def _fit(self, turns: list[Message]) -> list[Message]:
        """Drops the oldest exchanges until there is room for an answer."""
        context = self._runtime.prompts.context
        room = min(self._sampling.max_new_tokens, context // 4 + 1)
        if self._count(turns[-1:]) >= context:  # It is about to be refused, and nothing is forgotten for it.
            return turns[-1:]
        while len(turns) > 1 and self._count(turns) + room > context:
            _log.warning("the context is full, so the oldest exchange is forgotten")
            turns = turns[2:]
        return turns
