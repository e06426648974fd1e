"""What every request passes first: it gets an id, shows its key, and is counted."""

import hmac
import os
from collections.abc import Set

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.errors import ApiError
from treadle.server.metrics import Metrics

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def error_response(error: ApiError) -> Response:
    return Response(error.json(), error.status, _HEADERS.get(error.status), "application/json")


class Gate:
    def __init__(self, app: ASGIApp, routes: Set[str], api_key: str | None, metrics: Metrics) -> None:
        self._app, self._routes, self._metrics = app, routes, metrics
        self._key = None if api_key is None else os.fsencode(api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["request_id"] = request_id = os.urandom(12).hex()
        # Any other path would make a new time series.
        route = scope["path"] if scope["path"] in self._routes else "other"

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                self._metrics.responses.labels(route, message["status"]).inc()
            await send(message)

        app = self._app
        if route != "/health" and not self._admits(scope):
            problem = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            app = error_response(ApiError(problem, code="invalid_api_key", status=401))
        await app(scope, receive, send_marked)

    def _admits(self, scope: Scope) -> bool:
        if self._key is None:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key.strip(" ").encode("latin-1"), self._key)
