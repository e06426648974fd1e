"""subprocess's three calls, except that no descendant of the command outlives them."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from treadle_qualify import processes

Word = str | os.PathLike[str]
Command = Word | Sequence[Word]
Stream = int | IO[Any] | None


def call(
    args: Command,
    *,
    shell: bool = False,
    executable: str | None = None,
    cwd: Word | None = None,
    env: Mapping[str, str] | None = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
    timeout: float | None = None,
    **no_effect: object,
) -> int:
    """Returns the exit status, or raises subprocess.TimeoutExpired after `timeout` seconds."""
    known = {"start_new_session", "spin_time", "poll_procs", "close_fds", "bufsize", "text", "universal_newlines"}
    if unknown := sorted(no_effect.keys() - known - {"encoding", "errors"}):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    words = [os.fspath(args)] if isinstance(args, str | os.PathLike) else [os.fspath(word) for word in args]
    print("Running", processes.shown(words[0] if shell else words), file=sys.stderr, flush=True)
    sys.stdout.flush()
    command = [executable or "/bin/sh", "-c", *words] if shell else [executable or words[0], *words[1:]]
    with contextlib.ExitStack() as stack:
        null = stack.enter_context(open(os.devnull, "r+b")).fileno()
        output = _descriptor(stdout, 1, null)
        errors = output if stderr == subprocess.STDOUT else _descriptor(stderr, 2, null)
        streams = (_descriptor(stdin, 0, null), output, errors)
        folder = None if cwd is None else Path(cwd)
        process = stack.enter_context(processes.started(command, os.environ if env is None else env, folder, streams))
        process.wait(timeout)
        if process.returncode is None:
            raise subprocess.TimeoutExpired(args, timeout or 0)
        return process.returncode


def check_call(args: Command, **kwargs: Any) -> int:
    """`call`, but raises subprocess.CalledProcessError unless the status is 0."""
    if status := call(args, **kwargs):
        raise subprocess.CalledProcessError(status, args)
    return 0


def check_output(args: Command, **kwargs: Any) -> str:
    """`check_call`, but returns stdout as text."""
    with tempfile.TemporaryFile("w+", encoding=kwargs.get("encoding") or "utf-8", errors="replace") as captured:
        status = call(args, stdout=captured, **kwargs)
        captured.seek(0)
        output: str = captured.read()
    if status:
        raise subprocess.CalledProcessError(status, args, output)
    return output


def _descriptor(stream: Stream, inherited: int, null: int) -> int:
    if stream is None:
        return inherited
    if isinstance(stream, int):
        return null if stream in (subprocess.DEVNULL, subprocess.PIPE) else stream  # Nobody could read such a pipe.
    return stream.fileno()
