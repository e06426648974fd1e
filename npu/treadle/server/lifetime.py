"""Listens, drops stalled clients, and ends well: on a signal within the grace time, and at once if the engine fails."""

import asyncio
import signal
import socket
import time
from types import FrameType
from typing import Any

import uvicorn

from treadle.runtime.runtime import Runtime
from treadle.server.app import Api
from treadle.server.config import CLIENT_SECONDS, PARTING_SECONDS, Config
from treadle.server.errors import ApiError
from treadle.server.jobs import Jobs
from treadle.server.metrics import Metrics
from treadle_common.errors import UserError


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen on {host} port {port}: {error}; choose another --host or --port") from error
    # Connections inherit it. Without it, a token could wait for the client to acknowledge the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A client that stopped reading, or vanished, would otherwise keep its places in the queue.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, CLIENT_SECONDS * 1000)
    return listener


class Server(uvicorn.Server):
    def __init__(self, runtime: Runtime, config: Config) -> None:
        metrics = Metrics(runtime.engine.load(), runtime.placement.cache_bytes)
        self.jobs, self._loop = Jobs(runtime, metrics), runtime.loop
        self.was_interrupted = False
        self._grace = config.grace_seconds
        self._awaited_since: dict[tuple[Any, ...], float] = {}
        super().__init__(
            uvicorn.Config(
                Api(runtime, self.jobs, metrics, config).app(),
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=CLIENT_SECONDS,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.jobs.start()
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # Once a second
            self._close_slow_senders()
        return await super().on_tick(counter) or self.jobs.failure is not None

    def _close_slow_senders(self) -> None:
        """uvicorn's own timer runs only from a reply to the next byte, so it sees no request that is left half sent."""
        now, before, self._awaited_since = time.monotonic(), self._awaited_since, {}
        for connection in list(self.server_state.connections):
            request = getattr(connection, "cycle", None)
            awaits_headers = request is None or request.response_complete
            if request is None or awaits_headers or request.more_body:
                wait = connection, request, awaits_headers
                self._awaited_since[wait] = since = before.get(wait, now)
                if now - since > CLIENT_SECONDS:
                    connection.transport.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the grace time. A second SIGTERM does not: a supervisor may pass one on twice."""
        if sig == signal.SIGINT:
            self.was_interrupted = True
            self._grace = 0 if self.should_exit else self._grace
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing, loop = asyncio.create_task(super().shutdown(sockets)), asyncio.get_running_loop()
        start = loop.time()
        while not (closing.done() or self.jobs.refusal) and loop.time() - start < self._grace:
            await asyncio.wait([closing], timeout=0.1)
        self.jobs.fail_all(self.jobs.refusal or ApiError("the server is shutting down", status=503))
        await asyncio.wait([closing], timeout=PARTING_SECONDS)
        # What is left are clients that neither send nor read.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing
        self._loop.stop(PARTING_SECONDS)
