"""The terminal: a prompt with editing and history, and answers as they come."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from treadle.runtime.outputs import Piece

QUOTES = '"""'

_HISTORY_LINES = 1000


class Printer:
    """Reasoning goes to stderr, so that stdout holds only answers."""

    def __init__(self, shows_reasoning: bool = True) -> None:
        self._shows_reasoning, self._is_reasoning = shows_reasoning, False
        self._style = "\x1b[2m{}\x1b[0m" if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else "{}"

    def write(self, piece: Piece) -> None:
        if piece.reasoning and self._shows_reasoning:
            self._is_reasoning = True
            print(self._style.format(piece.reasoning), end="", file=sys.stderr, flush=True)
        if piece.text:
            self._end_reasoning()
            print(piece.text, end="", flush=True)

    def end_answer(self) -> None:
        self._end_reasoning()
        print(flush=True)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            print("\n", file=sys.stderr, flush=True)


class Keyboard:
    """Reads stdin, whether it is a terminal or a pipe."""

    def __init__(self, keeps_history: bool, survives_ctrl_c: bool) -> None:
        self.line_number = 0
        self._survives_ctrl_c = survives_ctrl_c
        self._save_history: Callable[[], None] = lambda: None
        if not sys.stdin.isatty():
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
            return
        with contextlib.suppress(ImportError):
            self._start_editing(keeps_history)

    def entries(self) -> Iterator[tuple[str, bool]]:
        """Each is a line or the lines between triple quotes, and comes with whether it was quoted."""
        while True:
            try:
                entry = self._entry()
            except EOFError:
                print(end="\n" * sys.stdin.isatty())
                return
            except KeyboardInterrupt:
                if not self._survives_ctrl_c:
                    raise
                print("\nUse Ctrl-D or /exit to leave.", file=sys.stderr)
            else:
                yield entry

    def _entry(self) -> tuple[str, bool]:
        first = self._line("> ").strip()
        if not first.startswith(QUOTES):
            return first, False
        lines = [first.removeprefix(QUOTES)]
        with contextlib.suppress(EOFError):
            while QUOTES not in lines[-1]:
                lines.append(self._line(". "))
        inside, _, after = "\n".join(lines).partition(QUOTES)
        return (inside + after).strip("\n"), True

    def _line(self, prompt: str) -> str:
        self.line_number += 1
        line = input(prompt if sys.stdin.isatty() else "")
        self._save_history()
        return line.removesuffix("\r")

    def _start_editing(self, keeps_history: bool) -> None:
        import readline  # Importing it gives input() editing and history.

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
        if not keeps_history:
            return
        path = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "treadle/chat_history")
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
            readline.read_history_file(path)
        except OSError as error:
            logging.getLogger("treadle").warning(
                "no history is kept, since %s cannot be used: %s", path, error.strerror
            )
            return
        readline.set_history_length(_HISTORY_LINES)

        def save() -> None:  # After each line, since SIGHUP ends the process at once.
            with contextlib.suppress(OSError):
                readline.write_history_file(path)

        self._save_history = save
