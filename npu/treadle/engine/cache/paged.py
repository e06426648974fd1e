"""Pages for every token, or for those inside a window."""

from collections.abc import Sequence

from treadle.backends.step import PAGE_SIZE, Paged
from treadle.engine.cache.group import Group, Marks
from treadle.engine.request import Request


class PagedGroup(Group):
    """Without a window, every full page can be found again.

    With one, only the windows before likely marks can. Other pages that fall out of it are the next to be filled, so
    a sequence's memory stops growing.
    """

    def __init__(self, blocks: int, state: Paged) -> None:
        super().__init__(blocks)
        self._window, self._spare = state.window, blocks
        self._size = state.ranks * PAGE_SIZE
        """Of a block, in tokens."""
        self._tables: dict[Request, list[int]] = {}

    def resumable(self, request: Request) -> set[int]:
        found, missing = {0}, -1
        for index in range(request.wanted // self._size):
            if request.key(end := (index + 1) * self._size) not in self.pool:
                if not self._window:
                    break
                missing = index
            elif missing < self._first(end):
                found.add(end)
        return found

    def attach(self, request: Request) -> None:
        first, pool = self._first(request.computed), self.pool
        ends = range((first + 1) * self._size, request.computed + 1, self._size)
        self._tables[request] = [self._spare] * first + [pool.hold(pool[request.key(end)]) for end in ends]

    def reserve(self, request: Request, end: int) -> bool:
        pages = self._tables[request]
        # Room for all its tokens: a prompt admitted with less would only be preempted half way.
        lacking = self._blocks_for(end if self._window else max(end, len(request.token_ids))) - len(pages)
        if lacking > self.pool.available:
            return False
        for _ in range(lacking):
            pages.append(self.pool.allocate())
        return True

    def table(self, request: Request, start: int, end: int) -> Sequence[int]:
        return self._tables[request][: self._blocks_for(end)]

    def publish(self, request: Request, start: int, marks: Marks) -> None:
        if not self._window:
            self._publish(request, start // self._size, request.computed)
        for mark in marks.likely if self._window else ():
            if start < mark <= request.computed:
                self._publish(request, self._first(mark), mark)

    def trim(self, request: Request, marks: Marks) -> None:
        pages, needed = self._tables[request], self._blocks_for(len(request.token_ids) + len(request.drafts))
        if len(pages) > needed:
            self.pool.release(pages[needed:])
            del pages[needed:]
        old = self._first(request.computed) - 1
        while old >= 0 and pages[old] != self._spare:
            self.pool.release([pages[old]])
            pages[old], old = self._spare, old - 1

    def detach(self, request: Request) -> None:
        if self._window:
            self._publish(request, self._first(request.computed), request.computed)
        self.pool.release([page for page in self._tables.pop(request) if page != self._spare])

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _first(self, position: int) -> int:
        """The first page that is seen from the start of the page that holds `position`."""
        return max(position - position % self._size + 1 - self._window, 0) // self._size if self._window else 0

    def _publish(self, request: Request, first: int, end: int) -> None:
        for index in range(first, end // self._size):
            self.pool.publish(self._tables[request][index], request.key((index + 1) * self._size))
