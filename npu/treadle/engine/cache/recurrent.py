"""Slots for a state of fixed size, and its snapshots."""

from collections.abc import Sequence

from treadle.backends.step import NO_SLOT, PAGE_SIZE
from treadle.engine.cache.group import Group, Marks
from treadle.engine.request import Request


class RecurrentGroup(Group):
    """A slot that holds the state at a page's end is never written again, and so is a snapshot with no copy made.

    Any other is updated in place, unless there are drafts: each of those has a slot, and rejecting one drops it.
    """

    def __init__(self, blocks: int) -> None:
        super().__init__(blocks)
        self._slots: dict[Request, dict[int, int]] = {}
        """Each request's, by how many tokens the state has seen."""

    def resumable(self, request: Request) -> set[int]:
        return {0, *(end for end in range(PAGE_SIZE, request.wanted + 1, PAGE_SIZE) if request.key(end) in self.pool)}

    def attach(self, request: Request) -> None:
        start = request.computed
        self._slots[request] = {start: self.pool.hold(self.pool[request.key(start)])} if start else {}

    def reserve(self, request: Request, end: int) -> bool:
        slots, length = self._slots[request], len(request.token_ids)
        if end <= length and end not in slots and request.computed % PAGE_SIZE:
            slots[end] = self.pool.hold(slots[request.computed])
        lacking = [position for position in range(min(end, length), end + 1) if position not in slots]
        if len(lacking) > self.pool.available:
            return False
        slots.update((position, self.pool.allocate()) for position in lacking)
        return True

    def reserve_marks(self, request: Request, end: int, marks: Marks) -> None:
        slots = self._slots[request]
        for mark in (*sorted(marks.likely), *self._affordable(marks)) if request.computed < request.wanted else ():
            is_new = request.computed < mark < end and mark not in slots and request.key(mark) not in self.pool
            if is_new and self.pool.available:
                slots[mark] = self.pool.allocate()

    def table(self, request: Request, start: int, end: int) -> Sequence[int]:
        slots = self._slots[request]
        return [slots.get(position, NO_SLOT) for position in range(start, end + 1)]

    def publish(self, request: Request, start: int, marks: Marks) -> None:
        for position, slot in self._slots[request].items():
            if start < position <= request.computed and (
                position in marks.likely or position in self._affordable(marks)
            ):
                self.pool.publish(slot, request.key(position))

    def trim(self, request: Request, marks: Marks) -> None:
        slots, kept = self._slots[request], (self._last_snapshot(request), request.computed)
        drafted = len(request.token_ids) + len(request.drafts) if request.drafts else 0
        for position in [each for each in slots if each not in kept and not request.computed < each <= drafted]:
            self.pool.release([slots.pop(position)], evict_first=position not in marks.likely)

    def detach(self, request: Request) -> None:
        if position := self._last_snapshot(request):
            self.pool.publish(self._slots[request][position], request.key(position))
        self.pool.release([*self._slots.pop(request).values()])

    def _affordable(self, marks: Marks) -> Sequence[int]:
        """The last of the possible marks, for up to a quarter of the pool."""
        return marks.possible[::-1][: self.pool.total // 4]

    def _last_snapshot(self, request: Request) -> int:
        return max(
            (each for each in self._slots[request] if each <= request.computed and not each % PAGE_SIZE), default=0
        )
