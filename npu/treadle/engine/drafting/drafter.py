"""What the engine asks of a drafter."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

from treadle.engine.cache.manager import CacheManager
from treadle.engine.request import Request


class Progress(NamedTuple):
    """What a step did for one request: it cached the positions from `start` to `request.computed`."""

    request: Request
    start: int
    room: int
    """How many drafts it can take, with blocks set aside."""
    cache: CacheManager


class Drafter(abc.ABC):
    def __init__(self, next_n: int) -> None:
        self.next_n = next_n

    @abc.abstractmethod
    def draft(self, batch: Sequence[Progress]) -> None:
        """Fills each request's empty `drafts`. Called after every step, with the requests in order of replica."""
