"""Commands that leave no process behind, however they or the harness end."""

import contextlib
import errno
import os
import re
import select
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from treadle_common.errors import TreadleError
from treadle_common.process_tree import Child, ProcessTree, send_signal

_GRACE_SECONDS = 5
_SECRET = r"(?:api[-_]?key|token|secret|password)"
# A tree's children start in their owner's folder, which is every thread's and so must not be changed.
_START_IN_FOLDER = (
    "import os, signal, sys; os.chdir(sys.argv[1]); signal.signal(signal.SIGPIPE, signal.SIG_DFL); "
    "os.execv(sys.argv[2], sys.argv[3:])"
)


class Process:
    """A running command. `returncode` is None until `wait` has seen it end."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self.returncode: int | None = None

    def wait(self, seconds: float | None) -> bool:
        """Whether the command itself ended in that time."""
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._tree, select.POLLIN)
            poller.poll(None if seconds is None else max(seconds, 0) * 1000)
            for _, code, _ in self._tree.exits():
                self.returncode = code
        return self.returncode is not None


@contextlib.contextmanager
def started(
    command: Sequence[str], environment: Mapping[str, str], folder: Path | None, streams: tuple[int, int, int]
) -> Iterator[Process]:
    """At the end of the block the command and its descendants get SIGTERM, and then SIGKILL."""
    command = list(command)
    if folder is not None:
        name = os.path.join(folder, command[0]) if os.sep in command[0] else command[0]
        program = shutil.which(name, path=environment.get("PATH", os.defpath))
        if not folder.is_dir() or not program:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name if folder.is_dir() else str(folder))
        command = [sys.executable, "-I", "-S", "-c", _START_IN_FOLDER, str(folder), os.path.abspath(program), *command]
    tree = ProcessTree([Child(command, dict(environment), streams)])
    try:
        yield Process(tree)
    finally:
        _stop(tree)


def _stop(tree: ProcessTree) -> None:
    members: dict[int, int] = {}
    try:
        members = tree.members()
        for pid in members:
            send_signal(pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while members and time.monotonic() < deadline:
            time.sleep(0.01)
            members = tree.members()
    finally:
        tree.close()
    if survivors := [str(pid) for pid in members if os.path.exists(f"/proc/{pid}")]:
        raise TreadleError(f"process {', '.join(survivors)} survived SIGKILL, and may still hold a device")


def shown(command: str | Sequence[str]) -> str:
    """A command as a log or a report may have it: quoted, and without the values of flags that look secret."""
    line = command if isinstance(command, str) else shlex.join(command)
    value = r"""(?:'[^']*'|"[^"]*"|[^\s'"])+"""
    line = re.sub(rf"(?i)'([\w-]*{_SECRET})=(?:[^']|'\"'\"')*'", r"\1=***", line)
    return re.sub(rf"(?i)((?<!\S)-[\w-]*{_SECRET}\s+|{_SECRET}=){value}", r"\1***", line)
