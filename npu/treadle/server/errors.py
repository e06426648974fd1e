"""A failure, in the shapes that OpenAI's and Anthropic's clients expect."""

import json
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from treadle.runtime.prompts import TooLong
from treadle_common.errors import UserError

OVERFLOW = "context_length_exceeded"

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "api_error"}


@dataclass(eq=False)
class ApiError(Exception):
    """Clients retry 429 and 5xx, so whatever a retry cannot cure must have another status."""

    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        code = OVERFLOW if isinstance(error, TooLong) else None
        return cls(str(error), code=code, status=400 if isinstance(error, UserError) else 500)

    def for_openai(self) -> dict[str, Any]:
        return {"error": self._fields(_TYPES)}

    def for_anthropic(self) -> dict[str, Any]:
        return {"type": "error", "error": self._fields(_ANTHROPIC_TYPES)}

    def response(self, path: str) -> Response:
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        return Response(json.dumps(body), self.status, _HEADERS.get(self.status), "application/json")

    def _fields(self, types: dict[int, str]) -> dict[str, Any]:
        kind = types.get(self.status, "invalid_request_error")
        # A message may quote the request, which may be megabytes long.
        return {
            "message": self.message[:1000],
            "type": kind,
            "param": self.param and self.param[:100],
            "code": self.code,
        }


CLIENT_LEFT = ApiError("the client has left", status=499)
"""Never raised or read. Its status is the one that nginx made customary in metrics."""
