"""A sequence on its way through the engine."""

import abc
import array
import hashlib
from collections.abc import Iterable, Sequence

from treadle.backends.step import PAGE_SIZE, Draw, Logits
from treadle_common.errors import TreadleError


class Request(abc.ABC):
    """Tokens to run, and what to do with the outputs of those from position `wanted` on."""

    def __init__(self, token_ids: Iterable[int], wanted: int, adapter: int = 0) -> None:
        self.token_ids = list(token_ids)
        """While the engine works a step ahead, the last is negative: it stands in for a token yet to be received."""
        self.most_tokens = len(self.token_ids)
        """The length that it may reach. The token that reaches it ends the request, and is never run."""
        self.adapter = adapter
        self.token_types: Sequence[int] = ()
        """For an encoder, which text of a pair each token belongs to. None is the first for all."""
        self.wanted = wanted
        """The first position whose output is still owed. Only what lies before it can come from a cached prefix."""
        self.computed = 0
        """How many tokens are in the cache."""
        self.cached_tokens: int | None = None
        """How many it found there when it first ran."""
        self.drafts: list[int] = []
        """Guesses at the tokens that follow `token_ids`, for the next step to check."""
        self.call = 0
        """The same for requests that were added together, and higher for later ones. Calls share the engine fairly."""
        self.replica = 0
        self.is_cancelled = False
        self.error: TreadleError | None = None
        """Why it failed. Kept for its own caller, since another may be the one stepping the engine."""
        self._keys = [adapter.to_bytes(24)]  # So no two adapters share a page.

    @property
    def done(self) -> bool:
        return self.wanted == len(self.token_ids) or self.error is not None

    @property
    def remaining(self) -> int:
        """How many of its tokens are not in the cache."""
        return len(self.token_ids) - self.computed

    @property
    def has_stand_in(self) -> bool:
        return self.token_ids[-1] < 0

    def key(self, position: int) -> bytes:
        """Names the tokens before `position`, which ends a page. Clients choose them, so the hash is strong."""
        keys = self._keys
        while (start := (len(keys) - 1) * PAGE_SIZE) < position:
            page = array.array("i", self.token_ids[start : start + PAGE_SIZE]).tobytes()
            keys.append(hashlib.blake2b(keys[-1] + page, digest_size=24).digest())
        return keys[position // PAGE_SIZE]

    def draw(self, position: int) -> Draw | None:
        """How the device may choose the token for `position` itself. None if the request must see the logits."""
        return None

    @abc.abstractmethod
    def receive(self, output: Logits | int) -> None:
        """Takes position `wanted`'s logits, or the token that `draw` led to. To go on, it appends to `token_ids`."""

    def fail(self, error: TreadleError) -> None:
        self.error = error
