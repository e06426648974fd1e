"""What the cache asks of each kind of state. Every position here, but an `end`, is the end of a page."""

import abc
from collections.abc import Sequence, Set
from typing import NamedTuple

from treadle.engine.cache.pool import Pool
from treadle.engine.request import Request


class Marks(NamedTuple):
    """Positions of a request to which a later one may come back."""

    likely: Set[int] = frozenset()
    possible: Sequence[int] = ()


class Group(abc.ABC):
    def __init__(self, blocks: int) -> None:
        self.pool = Pool(blocks)

    @abc.abstractmethod
    def resumable(self, request: Request) -> set[int]:
        """The positions, up to `wanted`, from which the request could go on with what the pool holds."""

    @abc.abstractmethod
    def attach(self, request: Request) -> None:
        """Takes hold of what it needs to go on from `computed`."""

    @abc.abstractmethod
    def reserve(self, request: Request, end: int) -> bool:
        """Sets aside what running up to `end` takes, if all of it can be had."""

    def reserve_marks(self, request: Request, end: int, marks: Marks) -> None:  # noqa: B027
        """Sets aside what keeping them takes, as far as there is room."""

    @abc.abstractmethod
    def table(self, request: Request, start: int, end: int) -> Sequence[int]: ...

    @abc.abstractmethod
    def publish(self, request: Request, start: int, marks: Marks) -> None:
        """Lets others find what is worth keeping of the positions from `start` to `computed`."""

    @abc.abstractmethod
    def trim(self, request: Request, marks: Marks) -> None:
        """Lets go of what neither its tokens nor its drafts still need."""

    @abc.abstractmethod
    def detach(self, request: Request) -> None:
        """Lets go of all, and leaves its last page's end to be found, since answers are quoted back."""
