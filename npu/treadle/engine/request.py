"""A sequence on its way through the engine."""

import abc
from collections.abc import Iterable

from treadle.step import Draw, Logits
from treadle_common.errors import TreadleError


class Request(abc.ABC):
    """Tokens to run, and what to do with the logits of those from position `wanted` on."""

    def __init__(self, token_ids: Iterable[int], wanted: int) -> None:
        self.token_ids = list(token_ids)
        self.wanted = wanted
        """The first position whose logits are still owed. Only what lies before it can come from a cached prefix."""
        self.computed = 0
        """How many tokens are in the cache."""
        self.drafts: list[int] = []
        """Guesses at the tokens that follow `token_ids`, for the next step to check."""
        self.replica = 0
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []
        self.error: TreadleError | None = None
        """Why it failed. Kept for its own caller, since another may be the one stepping the engine."""

    @property
    def done(self) -> bool:
        return self.wanted == len(self.token_ids) or self.error is not None

    @abc.abstractmethod
    def receive(self, logits: Logits) -> None:
        """Takes the logits of the positions from `wanted` on. To keep running, it appends to `token_ids`."""

    def draw(self, position: int) -> Draw | None:
        """How the device may choose the token for `position` itself. None if the request must see the logits."""
        return None

    def receive_token(self, token_id: int) -> None:
        """In place of `receive`, takes the token that `draw` led to."""
        raise NotImplementedError
