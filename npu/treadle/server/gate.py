"""What every request passes first: it gets an id, shows its origin and its key, and is counted and logged."""

import hmac
import logging
import os
import time
import urllib.parse
from collections.abc import Set

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.config import Config
from treadle.server.errors import ApiError
from treadle.server.metrics import Metrics

_log = logging.getLogger("treadle")

_ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's name, and Anthropic's.


class Gate:
    """Gives the scope a `request_id`, and `notes`, to which a handler adds what the log line should say."""

    def __init__(self, app: ASGIApp, routes: Set[str], config: Config, metrics: Metrics) -> None:
        self._app, self._routes, self._metrics = app, routes, metrics
        self._key = None if config.api_key is None else os.fsencode(config.api_key)
        self._entry: ASGIApp = self._guarded
        if config.cors_origins:  # Outside the guard: a browser's preflight has no key, and a page must see a 401.
            self._entry = CORSMiddleware(
                self._guarded,
                allow_origins=config.cors_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=[*_ID_HEADERS, "retry-after"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, request_id = time.monotonic(), 500, os.urandom(12).hex()
        scope["request_id"], scope["notes"] = request_id, []
        # Any other path would make a new time series.
        route = scope["path"] if scope["path"] in self._routes else "other"

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *((n.encode(), request_id.encode()) for n in _ID_HEADERS)]
                self._metrics.responses.labels(route, status).inc()
            await send(message)

        try:
            await self._entry(scope, receive, send_marked)
        finally:
            target = f"{scope['method'][:20]} {urllib.parse.quote(scope['path'][:100], errors='replace')}"
            notes = "".join(f" {note}" for note in scope.pop("notes"))  # An idle connection keeps its last scope.
            _log.info("%s %s %d %.3fs%s", request_id, target, status, time.monotonic() - start, notes)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] != "/health" and not self._admits(Headers(scope=scope)):
            problem = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            app = ApiError(problem, code="invalid_api_key", status=401).response(scope["path"])
        await app(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        if self._key is None:
            return True
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        return any(hmac.compare_digest(key.strip(" ").encode("latin-1"), self._key) for key in keys)
