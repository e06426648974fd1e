"""Keeps connections from using up the process: their number is capped, and those that send nothing are closed."""

import collections
import contextlib
import itertools
import logging
import os
import resource
import time
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from treadle.server.config import CLIENT_SECONDS, MAX_CONNECTIONS

ACCEPTED_AT_ONCE = 8
_SPARE_FILES = 64 + 4 * ACCEPTED_AT_ONCE  # The event loop takes a few turns to announce one, and to close another.


class Connections:
    def __init__(self) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        others = len(os.listdir("/proc/self/fd")) + _SPARE_FILES
        allowed = max(soft, min(MAX_CONNECTIONS + others, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        self._most = min(max(allowed - others, 1), MAX_CONNECTIONS)
        self._open = collections.OrderedDict[Any, None]()  # The longest silent first.
        self._awaited_since: dict[tuple[Any, ...], float] = {}
        self._has_warned = False

    def protocol(self) -> type[Any]:
        """uvicorn's, which reports here."""
        connections = self

        class Counted(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
            def connection_made(self, transport: Any) -> None:
                super().connection_made(transport)
                connections._add(self)

            def data_received(self, data: bytes) -> None:
                with contextlib.suppress(KeyError):  # It is being closed.
                    connections._open.move_to_end(self)
                super().data_received(data)

            def connection_lost(self, error: Exception | None) -> None:
                connections._open.pop(self, None)
                super().connection_lost(error)

        return Counted

    def close_slow_senders(self) -> None:
        """uvicorn's own timer runs only from a reply to the next byte, so it sees no request that is left half sent."""
        now, before, self._awaited_since = time.monotonic(), self._awaited_since, {}
        for connection in [each for each in self._open if _awaits_headers(each) or _is_sending(each)]:
            wait = connection, connection.cycle, _awaits_headers(connection)
            self._awaited_since[wait] = since = before.get(wait, now)
            if now - since > CLIENT_SECONDS:
                connection.transport.close()

    def _add(self, connection: Any) -> None:
        """Past the cap, the longest idle goes, or else one that is still sending, or else this one."""
        if len(self._open) < self._most:
            self._open[connection] = None
            return
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("treadle").warning("%d connections is the most, so idle ones are now closed", self._most)
        idle = next(itertools.chain(filter(_is_idle, self._open), filter(_is_sending, self._open)), connection)
        self._open[connection] = None
        del self._open[idle]
        idle.transport.abort()


def _awaits_headers(connection: Any) -> bool:
    return connection.cycle is None or connection.cycle.response_complete


def _is_idle(connection: Any) -> bool:
    return _awaits_headers(connection) and not connection.transport.get_write_buffer_size()


def _is_sending(connection: Any) -> bool:
    return not _awaits_headers(connection) and connection.cycle.more_body
