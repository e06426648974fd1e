"""Listens, and ends well: on a signal within the grace time, and at once if the engine fails."""

import asyncio
import signal
import socket
from types import FrameType

import uvicorn

from treadle.runtime.runtime import Runtime
from treadle.server.app import Api
from treadle.server.config import CLIENT_SECONDS, PARTING_SECONDS, Config
from treadle.server.connections import ACCEPTED_AT_ONCE, Connections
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
        self._connections = Connections()
        super().__init__(
            uvicorn.Config(
                Api(runtime, self.jobs, metrics, config).app(),
                interface="asgi3",
                http=self._connections.protocol(),
                backlog=ACCEPTED_AT_ONCE,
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
        for listener in sockets or ():  # asyncio takes one number for how many it accepts at once, and how many queue.
            listener.listen(socket.SOMAXCONN)

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # Once a second
            self._connections.close_slow_senders()
        return await super().on_tick(counter) or self.jobs.failure is not None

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
