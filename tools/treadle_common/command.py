"""What every command does round its work: help, version, exit codes, Ctrl-C, a closed pipe and `bazel run`'s folder."""

import errno
import inspect
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from treadle_common import __version__, flags
from treadle_common.errors import TreadleError, UserError

T = TypeVar("T")


def run(program: str, body: Callable[[list[str]], int | None]) -> NoReturn:
    """Calls `body` with the process's arguments, and exits with what it returns or raises."""
    # Popped, so that a command which this one starts in another folder stays there.
    if typed_in := os.environ.pop("BUILD_WORKING_DIRECTORY", None):
        os.chdir(typed_in)
    try:
        _answer_version(program, sys.argv[1:])
        code = body(sys.argv[1:]) or 0
        sys.stdout.flush()
    except TreadleError as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        code = error.exit_code
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        if error.errno == errno.ENOSPC:
            print(f"{program}: error: {error.strerror}", file=sys.stderr)
        # Python flushes stdout once more on its way out, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 128 + signal.SIGPIPE if error.errno == errno.EPIPE else 1
    sys.exit(code)


def parse_with_arguments(
    options_type: type[T], argv: Sequence[str], usage: str, *, stop_at_positional: bool = False
) -> tuple[T, list[str]]:
    """`flags.parse`, except that `--help` prints the usage, the dataclass's docstring and its flags, and exits."""
    _answer_version(usage.split()[0], argv)  # A subcommand's arguments start after its name.
    try:
        return flags.parse(options_type, argv, stop_at_positional=stop_at_positional)
    except flags.HelpRequested:
        print(f"usage: {usage}\n\n{inspect.getdoc(options_type)}\n\n{flags.describe(options_type)}")
        print("  --version\n      Show the version. It must be the first flag.", flush=True)
        sys.exit(0)


def parse(options_type: type[T], argv: Sequence[str], usage: str) -> T:
    """`parse_with_arguments` for a command that takes only flags."""
    options, positional = parse_with_arguments(options_type, argv, usage)
    if positional:
        raise UserError(f"unexpected argument {positional[0]!r}; quote a value that has spaces, or see --help")
    return options


def _answer_version(program: str, argv: Sequence[str]) -> None:
    if argv and argv[0] == "--version":
        print(program, __version__, flush=True)
        sys.exit(0)
