"""Chooses the subcommand."""

import importlib
import logging
import sys
from typing import NoReturn

from treadle_common import command
from treadle_common.errors import UserError

# Each module has `run(argv)`, and is imported only when it is chosen.
_COMMANDS = {
    "generate": ("generate", "Continue prompts."),
    "chat": ("chat", "Talk with a model."),
    "embed": ("embed", "Turn texts into vectors, or score them against a query."),
    "serve": ("serve", "Answer OpenAI's and Anthropic's HTTP requests."),
    "convert": ("convert", "Write a portable, quantised checkpoint."),
    "build": ("build", "Pack a checkpoint into an engine that starts at once."),
    "plan": ("plan", "Check a recipe, and show its groups of ranks and their memory."),
    "bench": ("bench", "Measure speed, alone or beside llama.cpp."),
    "eval": ("evaluate", "Measure perplexity, and the distance from float32."),
}


def main() -> NoReturn:
    command.run("treadle", _dispatch)


def _dispatch(argv: list[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("treadle: %(message)s"))
    logging.getLogger("treadle").addHandler(handler)
    logging.getLogger("treadle").setLevel(logging.INFO)
    if len(argv) > 1 and argv[0] == "help":
        argv = [argv[1], "--help"]
    name = argv[0] if argv else None
    if name in ("--help", "-h", "help"):
        rows = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in _COMMANDS.items())
        print(f"usage: treadle COMMAND [flags]\n\n{rows}\n\n`treadle COMMAND --help` lists a command's flags.")
    elif name in _COMMANDS:
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        importlib.import_module(f"treadle.cli.{_COMMANDS[name][0]}").run(argv[1:])
    else:
        problem = f"unknown command {name!r}" if name else "a command is needed"
        raise UserError(f"{problem}; choose one of {', '.join(_COMMANDS)}")


if __name__ == "__main__":
    main()
