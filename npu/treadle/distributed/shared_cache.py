"""What the two modes in which ranks work on one sequence's cache have in common."""

import abc
from collections.abc import Sequence
from typing import Any, cast

from treadle.backends.interface import AnyBackend
from treadle.backends.step import Chunk, Limits
from treadle.distributed.group import Group


class SharedCache(abc.ABC):
    """Rewrites each step, and stands in for the backend, so that neither the engine nor a layer knows of the mode."""

    backend_limits: Limits
    """What the backend must set aside, for the limits that the engine keeps to."""
    may_cut = True
    """Whether the step that was last rewritten may run as micro-batches."""

    def __init__(self, group: Group, limits: Limits) -> None:
        self._group, self._limits = group, limits

    @abc.abstractmethod
    def rewrite(self, chunks: Sequence[Chunk], is_draft: bool) -> Sequence[Chunk]:
        """Of all replicas, with their outputs in the same order. Every rank is given every step."""

    def around(self, backend: AnyBackend) -> AnyBackend:
        """The backend, but for the operators that a subclass defines."""
        self._backend = backend
        return cast(AnyBackend, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)
