"""A failure as OpenAI's clients expect it."""

import json
from dataclasses import dataclass

from treadle.runtime.prompts import TooLong
from treadle_common.errors import UserError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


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
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        return cls(str(error), code=code, status=400 if isinstance(error, UserError) else 500)

    def json(self) -> str:
        kind = _TYPES.get(self.status, "invalid_request_error")
        # A message may quote the request, which may be megabytes long.
        error = {"message": self.message[:1000], "type": kind, "param": self.param and self.param[:100]}
        return json.dumps({"error": error | {"code": self.code}})


CLIENT_LEFT = ApiError("the client has left", status=499)
"""Never raised or read. Its status is the one that nginx made customary in metrics."""
