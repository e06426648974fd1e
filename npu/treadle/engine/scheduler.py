"""Chooses each step's tokens: continuous batching, chunked prefill, prefix reuse and preemption."""

import collections

from treadle.engine.pages import PagePool, page_key
from treadle.engine.request import Request
from treadle.step import PAGE_SIZE, Limits, pages_for


class Scheduler:
    """First come, first served.

    A request is admitted only with budget that older ones left over, so those that decode always go before a prompt,
    and a long prompt delays them by one chunk at most. The pool holds one whole context, so the oldest can always run.
    """

    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.preemptions = 0
        self.reused_tokens = 0
        self._limits = limits
        self._waiting: collections.OrderedDict[Request, None] = collections.OrderedDict()
        self._running: list[Request] = []  # Oldest first.

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        self._waiting[request] = None

    def remove(self, request: Request) -> None:
        """Drops a request, wherever it is, and frees its pages."""
        self._waiting.pop(request, None)
        if request in self._running:
            self._running.remove(request)
            pages, request.pages, request.drafts, request.computed = request.pages, [], [], 0
            self.pool.release(pages)

    def schedule(self) -> list[tuple[Request, int]]:
        """The requests to run next, each with how many tokens it runs from `computed` on, drafts included."""
        chunks: list[tuple[Request, int]] = []
        budget = self._limits.tokens
        if self.pool.available < len(self._running):
            self._take_back_draft_pages()
        while budget and (len(chunks) < len(self._running) or self._admit()):
            request = self._running[len(chunks)]
            if not self._grow(request):
                break
            if request.drafts:
                # Drafts take no row from a request that runs after them.
                del request.drafts[max(budget - len(self._running) + len(chunks), 0) :]
            count = min(budget, len(request.token_ids) - request.computed) + len(request.drafts)
            chunks.append((request, count))
            budget -= count
        return chunks

    def advance(self, request: Request, count: int) -> None:
        """Records that `count` more of a request's tokens are in the cache."""
        filled = range(request.computed // PAGE_SIZE, (request.computed + count) // PAGE_SIZE)
        request.computed += count
        for index in filled:
            self.pool.publish(request.pages[index], _key(request, index))

    def room_for_drafts(self, request: Request, most: int) -> int:
        """Sets pages aside for up to `most` drafts, and returns how many fit. No one is preempted for a guess."""
        length = len(request.token_ids)
        if request.done or not request.computed == request.wanted == length - 1:
            return 0
        end = min(length + most, self._limits.context)
        while len(request.pages) * PAGE_SIZE < end and self.pool.available:
            request.pages.append(self.pool.allocate())
        return max(min(end, len(request.pages) * PAGE_SIZE) - length, 0)

    def _take_back_draft_pages(self) -> None:
        """If the running requests' own tokens need them."""
        lacking = [pages_for(len(request.token_ids)) - len(request.pages) for request in self._running]
        if sum(max(count, 0) for count in lacking) <= self.pool.available:
            return
        for request, count in zip(self._running, lacking, strict=True):
            if count < 0:
                spare, request.pages[count:], request.drafts = request.pages[count:], [], []
                self.pool.release(spare)

    def _admit(self) -> bool:
        if not self._waiting or len(self._running) == self._limits.sequences:
            return False
        request = next(iter(self._waiting))
        prefix = []
        for index in range(request.wanted // PAGE_SIZE):
            if (page := self.pool.find(_key(request, index))) is None:
                break
            prefix.append(page)
        # Room for all its tokens: a prompt admitted with less would only be preempted half way.
        if pages_for(len(request.token_ids)) - sum(map(self.pool.is_held, prefix)) > self.pool.available:
            return False
        for page in prefix:
            self.pool.share(page)
        request.pages, request.computed = prefix, len(prefix) * PAGE_SIZE
        self.reused_tokens += request.computed
        del self._waiting[request]
        self._running.append(request)
        return True

    def _grow(self, request: Request) -> bool:
        """Finds pages for all of a request's tokens by preempting the youngest. False if that is the request."""
        while len(request.pages) * PAGE_SIZE < len(request.token_ids):
            if self.pool.available:
                request.pages.append(self.pool.allocate())
                continue
            youngest = self._running[-1]
            self.remove(youngest)
            self.add(youngest)
            self._waiting.move_to_end(youngest, last=False)
            self.preemptions += 1
            if youngest is request:
                return False
        return True


def _key(request: Request, index: int) -> bytes:
    keys = request.page_keys
    while len(keys) <= index:
        start = len(keys) * PAGE_SIZE
        keys.append(page_key(keys[-1] if keys else b"", request.token_ids[start : start + PAGE_SIZE]))
    return keys[index]
