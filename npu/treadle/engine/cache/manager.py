"""One replica's cache: a group for each kind of state, kept in step."""

import collections
from collections.abc import Sequence, Set

from treadle.backends.step import PAGE_SIZE, Limits, Paged
from treadle.engine.cache.group import Group, Marks
from treadle.engine.cache.paged import PagedGroup
from treadle.engine.cache.recurrent import RecurrentGroup
from treadle.engine.request import Request

_SPACING = 4 * PAGE_SIZE
_MOST_SEEN = 1 << 16


class CacheManager:
    def __init__(self, limits: Limits, message_ends: Set[int]) -> None:
        """`message_ends` are the tokens that end a message of a conversation."""
        self.groups: list[Group] = [
            PagedGroup(blocks, state) if isinstance(state, Paged) else RecurrentGroup(blocks)
            for state, blocks in limits.blocks.items()
        ]
        paged = [state for state in limits.blocks if isinstance(state, Paged)]
        self._message_ends = message_ends
        self._keeps_all = len(limits.blocks) == sum(not state.window for state in paged)
        self._unit = PAGE_SIZE * max((state.ranks for state in paged), default=1)
        """Every group's blocks end at its multiples."""
        self._marks: dict[Request, Marks] = {}
        self._seen: collections.OrderedDict[bytes, None] = collections.OrderedDict()
        """The keys of recent prompts' pages, oldest first."""

    def find(self, request: Request) -> int:
        """The length of the longest prefix that every group holds."""
        return max(set.intersection(*(group.resumable(request) for group in self.groups)))

    def admit(self, request: Request, most_tokens: int) -> bool:
        """Moves `computed` past that prefix, if there is room for a chunk after it."""
        request.computed = self.find(request)
        for group in self.groups:
            group.attach(request)
        if not self.reserve(request, min(len(request.token_ids), request.computed + most_tokens)):
            self.release(request)
            return False
        self._marks[request] = Marks() if self._keeps_all else self._find_marks(request)
        return True

    def reserve(self, request: Request, end: int) -> bool:
        return all(group.reserve(request, end) for group in self.groups)

    def reserve_marks(self, request: Request, end: int) -> None:
        for group in self.groups:
            group.reserve_marks(request, end, self._marks[request])

    def tables(self, request: Request, start: int, end: int) -> list[Sequence[int]]:
        return [group.table(request, start, end) for group in self.groups]

    def advance(self, request: Request, count: int) -> None:
        """Records that `count` more tokens are in the cache. Nothing is freed yet, for a draft model runs them next."""
        start, request.computed = request.computed, request.computed + count
        for group in self.groups:
            group.publish(request, start, self._marks[request])

    def trim(self, request: Request) -> None:
        for group in self.groups:
            group.trim(request, self._marks[request])

    def release(self, request: Request) -> None:
        for group in self.groups:
            group.detach(request)
        self._marks.pop(request, None)
        request.drafts, request.computed = [], 0

    def _find_marks(self, request: Request) -> Marks:
        """Where conversations come back: the ends of messages and of the prompt, and where prompts have parted."""
        length, parting = request.wanted, 0
        for end in range(PAGE_SIZE, length + 1, PAGE_SIZE):
            parting = end if (key := request.key(end)) in self._seen else parting
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > _MOST_SEEN:
            self._seen.popitem(last=False)
        ends = [end for end, token in enumerate(request.token_ids[:length], 1) if token in self._message_ends]
        # The next prompt may part a little sooner than any of them.
        points = [
            each - back for each in (*ends[:1], *ends[-2:], length, parting) for back in (0, _SPACING - PAGE_SIZE)
        ]
        likely = {each - each % self._unit for each in points if each >= self._unit}
        last_message = ends[-2] if len(ends) > 1 else 0
        return Marks(likely, range(last_message - last_message % _SPACING + _SPACING, length + 1, _SPACING))
