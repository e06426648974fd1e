"""Carrying the ranks' output to the console and the log files.

A thread of its own does this, so that a reader who has stopped reading holds up the ranks, as it would any program,
but never the handling of a signal or a failure.
"""

import collections
import contextlib
import dataclasses
import errno
import os
import selectors
import termios
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from treadle_common.errors import UserError
from treadle_launcher import console
from treadle_launcher.outcome import notice
from treadle_launcher.plan import LaunchPlan
from treadle_launcher.routes import LineFilter, Route

_CHUNK_BYTES = 1 << 16
_TAIL_BYTES = 1 << 16
_PROMPT_SECONDS = 0.2


@dataclasses.dataclass
class _Stream:
    source: int
    descriptor: int  # The launcher's own that it stands for: 1 or 2.
    prefix: bytes
    writer: console.LineWriter | None
    logs: dict[int, Callable[[bytes], bytes]]  # Each file's descriptor, and its part of a chunk.
    tail: bytes = b""
    line_started_at: float | None = None
    """When the unfinished line that is held back began."""


class Relay:
    """The output of one attempt. `resources` closes what it opens.

    Attributes:
      error: why the console can no longer be written to.
    """

    def __init__(self, plan: LaunchPlan, resources: contextlib.ExitStack) -> None:
        self.error: OSError | None = None
        self._plan = plan
        self._resources = resources
        self._screens = console.screens()
        self._streams: dict[tuple[int, int], _Stream] = {}
        self._notices: collections.deque[str] = collections.deque()
        self._thread = threading.Thread(target=self._run, name="treadle-relay", daemon=True)
        self._woken, self._wake = map(self._owned, os.pipe())
        self._finishing = self._collecting_stacks = self._writing = False
        self._active_at = time.monotonic()

    def connect(self, rank: int, descriptor: int, route: Route) -> int:
        """Returns a new descriptor, for the caller to close, that a rank can use as its stdout (1) or stderr (2)."""
        plan, screen, shown, prefix = self._plan, self._screens[descriptor], route.shown, route.prefix
        if plan.world_size == 1 and shown and not (prefix or route.log or plan.stall_timeout):
            return os.dup(descriptor)
        logs: dict[int, Callable[[bytes], bytes]] = {}
        if route.log:
            logs[self._open_log(route.log)] = bytes
        if route.filtered_log:
            logs[self._open_log(route.filtered_log)] = LineFilter(route)
        live = shown and rank == min(plan.rank_filter or [0])
        source, sink = _open_terminal() if live and screen.is_terminal else os.pipe()
        writer = console.LineWriter(descriptor, screen, prefix, live) if shown else None
        self._streams[rank, descriptor] = _Stream(self._owned(source), descriptor, prefix, writer, logs)
        self.resize()
        return sink

    def start(self) -> None:
        """Starts to relay, once every rank is connected."""
        self._active_at = time.monotonic()
        self._thread.start()

    def say(self, message: str) -> None:
        """Puts a line of the launcher's own among the ranks' lines."""
        self._notices.append(message)
        os.write(self._wake, b".")

    def resize(self) -> None:
        """Gives pseudo-terminals the real one's size, less the prefix, so that a progress bar does not wrap."""
        for stream in self._streams.values():
            if os.isatty(stream.source):
                with contextlib.suppress(termios.error):  # The real one has hung up.
                    rows, columns = termios.tcgetwinsize(stream.descriptor)
                    termios.tcsetwinsize(stream.source, (rows, max(0, columns - len(stream.prefix))))

    def active_at(self) -> float:
        """When a rank last printed. Ranks that wait for a slow reader count as printing."""
        return time.monotonic() if self._writing else self._active_at

    def collect_stacks(self) -> None:
        """From now on, keeps stderr off the console: stack dumps are printed later, rank by rank."""
        self._collecting_stacks = True

    def stderr_tail(self, rank: int) -> str:
        """The last of what a rank wrote to stderr."""
        stream = self._streams.get((rank, 2))
        return stream.tail.decode(errors="replace") if stream else ""

    def finish(self, seconds: float) -> bool:
        """Once the ranks are gone, waits this long for their output to be written, and says whether it has been."""
        if not self._finishing:
            self._finishing = True
            os.write(self._wake, b".")
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _owned(self, descriptor: int) -> int:
        self._resources.callback(self._close, descriptor)
        return descriptor

    def _close(self, descriptor: int) -> None:
        # A thread that was given up on may yet wake, and must not find another file under the same number.
        if not self._thread.is_alive():
            os.close(descriptor)

    def _open_log(self, path: Path) -> int:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return self._owned(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
        except OSError as error:
            raise UserError(f"--log-dir: cannot write {path}: {error.strerror}") from error

    def _run(self) -> None:
        own = console.LineWriter(2, self._screens[2], b"")
        with selectors.DefaultSelector() as selector:
            selector.register(self._woken, selectors.EVENT_READ)
            for stream in self._streams.values():
                selector.register(stream.source, selectors.EVENT_READ, stream)
            while True:
                # At the end, stop when nothing is left to read: a descriptor passed out of the job brings no EOF.
                last_round = self._finishing
                ready = selector.select(0 if last_round else _PROMPT_SECONDS)
                for key, _ in ready:
                    if key.data is None:
                        os.read(self._woken, _CHUNK_BYTES)
                    elif not self._carry(key.data):
                        selector.unregister(key.fd)
                while self._notices:
                    with self._console():
                        own.write(notice(self._notices.popleft()).encode(errors="replace") + b"\n")
                if last_round and not ready:
                    break
                self._show_prompts()
        for stream in self._streams.values():
            if stream.writer:
                with self._console():
                    stream.writer.close()
        if open_line := self._screens[2].open_line:  # The launcher's report starts on a line of its own.
            with self._console():
                open_line.end_line()

    def _carry(self, stream: _Stream) -> bool:
        """Passes on one chunk, and returns whether more may come."""
        try:
            data = os.read(stream.source, _CHUNK_BYTES)
        except OSError as error:
            if error.errno != errno.EIO:  # A pseudo-terminal's way to say EOF.
                raise
            data = b""
        if data:
            self._active_at = time.monotonic()
            if b"\n" in data or stream.line_started_at is None:
                stream.line_started_at = None if data.endswith(b"\n") else self._active_at
        if stream.descriptor == 2:
            stream.tail = (stream.tail + data)[-_TAIL_BYTES:]
        for log, select in list(stream.logs.items()):
            try:
                console.write_all(log, select(data))
            except OSError as error:
                del stream.logs[log]
                self._notices.append(f"a log file is cut short: {error.strerror}")
        if stream.writer and not (self._collecting_stacks and stream.descriptor == 2):
            self._writing = True
            with self._console():
                if data:
                    stream.writer.write(data)
                else:
                    stream.writer.close()
            self._active_at, self._writing = time.monotonic(), False
        return bool(data)

    def _show_prompts(self) -> None:
        if self._screens[1].is_terminal or self._screens[2].is_terminal:
            for stream in self._streams.values():
                started = stream.line_started_at
                if stream.writer and started is not None and time.monotonic() - started >= _PROMPT_SECONDS:
                    stream.line_started_at = None
                    with self._console():
                        stream.writer.show_prompt()

    @contextlib.contextmanager
    def _console(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


def _open_terminal() -> tuple[int, int]:
    """A pseudo-terminal, for the libraries that draw a progress bar only on one. It leaves line ends alone."""
    source, sink = os.openpty()
    modes = termios.tcgetattr(sink)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(sink, termios.TCSANOW, modes)
    return source, sink
