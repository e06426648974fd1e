"""What every command does round its work: help, exit codes, signals, closed streams and `bazel run`'s folder."""

import errno
import fcntl
import inspect
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from treadle_common import __version__, flags, stopping
from treadle_common.errors import TreadleError, UserError

T = TypeVar("T")


def run(program: str, body: Callable[[list[str]], int | None]) -> NoReturn:
    """Calls `body` with the process's arguments, and exits with what it returns or raises."""
    # Popped, so that a command which this one starts in another folder stays there.
    if typed_in := os.environ.pop("BUILD_WORKING_DIRECTORY", None):
        os.chdir(typed_in)
    _fill_closed_streams()
    problem = None
    try:
        stopping.install()
        _answer_version(program, sys.argv[1:])
        code = body(sys.argv[1:]) or 0
        sys.stdout.flush()
    except TreadleError as error:
        problem, code = str(error), error.exit_code
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except stopping.Terminated as stop:
        stopping.terminate_at_once()
        signal.raise_signal(stop.args[0])  # To systemd an exit code is a failure, and its own signal is not.
        code = 128 + stop.args[0]  # A container's first process survives that.
    except OSError as error:
        if error.errno == errno.EPIPE:
            code = 128 + signal.SIGPIPE
        elif error.errno == errno.ENOSPC:
            problem, code = error.strerror, 1
        elif error.errno == errno.EBADF and fcntl.fcntl(sys.stdout, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            problem, code = "stdout is closed; to discard the output, send it to /dev/null", 1
        else:
            raise
    for stream, words in ((sys.stdout, ""), (sys.stderr, f"{program}: error: {problem}\n" if problem else "")):
        try:
            print(words, end="", file=stream, flush=True)
        except OSError:  # Python flushes once more on its way out, and would change the exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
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


def _fill_closed_streams() -> None:
    """Or the next file to be opened would take the number. stdin is empty, stdout refuses, and stderr discards."""
    for name, access in (("stdin", os.O_RDONLY), ("stdout", os.O_RDONLY), ("stderr", os.O_WRONLY)):
        if getattr(sys, name) is None:
            os.set_inheritable(descriptor := os.open(os.devnull, access), True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w", errors="backslashreplace"))


def _answer_version(program: str, argv: Sequence[str]) -> None:
    if argv and argv[0] == "--version":
        print(program, __version__, flush=True)
        sys.exit(0)
