"""What the server is told at start, and the limits that no flag moves."""

from dataclasses import dataclass

MAX_CONNECTIONS = 16_384
MAX_NESTING = 64
MAX_CHOICES = 128
MAX_PROMPTS = 256
MAX_TEXTS = 2048
"""To embed or to rerank."""
TEXTS_A_PLACE = 32
"""So many of those take one place in the queue."""
MAX_MESSAGES = 4096
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2_000_000
"""In one reply, which is held in memory."""

CLIENT_SECONDS = 75
"""For each of: a request's headers, its body, and a reply that lies unread.

It is longer than clients keep an idle connection, so that none sends on one that is being closed.
"""

PARTING_SECONDS = 2
"""After the grace time: for the last errors to be written, and again for the last step to end."""


@dataclass(frozen=True, kw_only=True)
class Config:
    names: tuple[str, ...]
    """What a request may call the model. Replies use the first."""
    api_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    max_body_bytes: int = 4 << 20
    max_queue: int = 1024
    grace_seconds: float = 30.0
    stall_seconds: float = 120.0
    log_requests: bool = False
