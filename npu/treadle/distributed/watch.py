"""Heartbeats between the ranks, which tell a slow rank from one that has died, hung or been cut off.

Each rank has one connection, to rank 0, which passes on what it learns. A beat is an empty line, and news is JSON.
"""

import contextlib
import json
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from treadle_common.errors import TreadleError

_BEAT_SECONDS = 0.5
_NEWS_SECONDS = 2.0


class Watch:
    """A rank that ends may have finished its work, so at first only the waits for that rank fail.

    After `timeout` seconds without a beat from some rank, ended or not, the ranks give up, and every wait fails.
    """

    def __init__(self) -> None:
        self.has_given_up = False
        self._lost: dict[int, str] = {}
        self._listeners: list[Callable[[], None]] = []
        self._has_news, self._is_closed = threading.Event(), False

    def start(self, hosts: Sequence[str], connections: Mapping[int, socket.socket], timeout: float) -> None:
        """`hosts` has each rank's. `connections` is by rank."""
        self._hosts, self._connections, self._timeout = hosts, connections, timeout
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True

    def listen(self, listener: Callable[[], None]) -> None:
        """It is called at each loss, on the watch's thread, and at once if there has been one."""
        self._listeners.append(listener)
        if self._lost:
            listener()

    def is_lost(self, rank: int) -> bool:
        return self.has_given_up or rank in self._lost

    def error(self) -> TreadleError:
        """Names the first rank that was lost, since the others may have ended because of it."""
        return self.error_for(*next(iter(self._lost.copy().items())))

    def error_for(self, rank: int, reason: str) -> TreadleError:
        return TreadleError(f"lost contact with rank {rank} on {self._hosts[rank]}: {reason}")

    @contextlib.contextmanager
    def reaching_others(self) -> Iterator[None]:
        """Round calls of torch.distributed, whose errors name an address at best."""
        try:
            yield
        except RuntimeError as error:
            if self._has_news.wait(_NEWS_SECONDS):
                raise self.error() from error
            reason = str(error).rpartition("] ")[2].partition(". ")[0]
            raise TreadleError(f"lost contact with another rank: {reason}") from error

    def _run(self) -> None:
        # Beats are counted and not timed, so that a job which is suspended as a whole can go on afterwards.
        missed, unread = dict.fromkeys(self._connections, 0), dict.fromkeys(self._connections, b"")
        with selectors.DefaultSelector() as selector:
            for rank, connection in self._connections.items():
                connection.setblocking(False)
                selector.register(connection, selectors.EVENT_READ, rank)
            next_beat = time.monotonic()
            while not (self._is_closed or self.has_given_up):
                for key, _ in selector.select(next_beat - time.monotonic()):
                    if not (data := _read(self._connections[rank := key.data])):
                        selector.unregister(key.fileobj)
                        self._lose(rank, "it has ended", give_up=False)
                    *lines, unread[rank] = (unread[rank] + data).split(b"\n")
                    missed[rank] = 0
                    for line in filter(None, lines):
                        self._lose(*json.loads(line))
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + _BEAT_SECONDS
                    self._send(b"\n")
                    missed = {rank: count + 1 for rank, count in missed.items()}
                    if (missed[rank := max(missed, key=missed.__getitem__)] - 1) * _BEAT_SECONDS > self._timeout:
                        self._lose(rank, f"no heartbeat for {self._timeout:g} s", give_up=True)
        for connection in self._connections.values():
            connection.close()

    def _lose(self, rank: int, reason: str, give_up: bool) -> None:
        self._lost.setdefault(rank, reason)
        self.has_given_up |= give_up
        if 0 not in self._connections:
            self._send(json.dumps([rank, reason, give_up]).encode() + b"\n")
        self._has_news.set()
        for listener in self._listeners:
            listener()

    def _send(self, line: bytes) -> None:
        for connection in self._connections.values():
            with contextlib.suppress(OSError):  # Reading finds out what has become of it.
                connection.send(line, socket.MSG_NOSIGNAL)


def _read(connection: socket.socket) -> bytes:
    try:
        return connection.recv(1 << 16)
    except OSError:
        return b""
