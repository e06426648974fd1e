"""`treadle chat`"""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle.cli.loading import load
from treadle.config.options import Options
from treadle.config.sampling import Sampling
from treadle.runtime.settings import resolve
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import Given, flag

if TYPE_CHECKING:
    from treadle.runtime.runtime import Runtime

_log = logging.getLogger("treadle")

Messages = list[dict[str, str]]


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Answers each line of standard input, and remembers the conversation.

    /clear starts a new conversation, and /exit or Ctrl-D ends.
    At a terminal, on one rank, Ctrl-C cuts an answer short.
    """

    system: str | None = flag("The system message.", default=None)
    sampling: Given[Sampling]
    model: Options


def run(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "treadle chat --model NAME_OR_FOLDER [flags]")
    settings = resolve(flags.model, uses=["sampling", "chat"])
    sampling = dataclasses.replace(settings.sampling, **flags.sampling)
    if sampling.logprobs is not None:
        raise UserError("a chat prints no logprobs; use `treadle generate --chat --json --logprobs N`")
    runtime = load(settings)
    opening = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    runtime.prompts.chat([*opening, {"role": "user", "content": "Hello"}])  # A model that cannot chat says so now.
    turns: Messages = []
    for number, line in enumerate(_lines(), 1):
        if line.lower() == "/exit":
            break
        if line.lower() == "/clear":
            turns = []
        elif line:
            try:
                if "\0" in line:
                    raise UserError("it has NUL characters, as UTF-16 does; give UTF-8")
                asked, prompt = _fit(runtime, opening, [*turns, {"role": "user", "content": line}], sampling)
                turns = [*asked, {"role": "assistant", "content": _answer(runtime, prompt, sampling)}]
            except UserError as error:
                if not sys.stdin.isatty():
                    raise UserError(f"stdin, line {number}: {error}") from None
                _log.error("error: %s", error)


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
        yield from map(str.strip, sys.stdin)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives input() editing and history.
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ").strip()
    print()


def _fit(runtime: "Runtime", opening: Messages, turns: Messages, sampling: Sampling) -> tuple[Messages, list[int]]:
    """Drops the oldest exchanges until there is room for an answer. Returns the turns left, and their prompt."""
    room = min(sampling.max_new_tokens, runtime.prompts.context // 4 + 1)
    while len(prompt := runtime.prompts.chat([*opening, *turns])) + room > runtime.prompts.context and len(turns) > 1:
        _log.warning("the context is full, so the oldest exchange is forgotten")
        turns = turns[2:]
    return turns, prompt


def _answer(runtime: "Runtime", prompt: list[int], sampling: Sampling) -> str:
    texts = []
    try:
        with contextlib.closing(runtime.stream([runtime.requests([prompt], sampling)[0].as_reply()])) as pieces:
            for piece in pieces:
                print(piece.text, end="", flush=True)
                texts.append(piece.text)
    except KeyboardInterrupt:
        if not sys.stdin.isatty() or runtime.executor:  # The launcher is stopping the ranks.
            raise
    print(flush=True)
    return "".join(texts)
