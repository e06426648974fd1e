"""Chooses each step's tokens: continuous batching, chunked prefill, prefix reuse and preemption."""

import collections

from treadle.backends.step import Limits
from treadle.engine.cache.manager import CacheManager
from treadle.engine.request import Request


class Scheduler:
    """First come, first served.

    A request is admitted only with budget that older ones left over, so those that decode always go before a prompt,
    and a long prompt delays them by one chunk at most. The cache holds one whole context, so the oldest can always run.
    """

    def __init__(self, limits: Limits, cache: CacheManager) -> None:
        self.cache, self._limits = cache, limits
        self.preemptions = self.reused_tokens = 0
        self.waiting: collections.OrderedDict[Request, None] = collections.OrderedDict()
        self.running: list[Request] = []  # Oldest first.

    def remove(self, request: Request) -> None:
        """Drops a request, wherever it is, and frees its blocks."""
        self.waiting.pop(request, None)
        if request in self.running:
            self.running.remove(request)
            self.cache.release(request)

    def schedule(self) -> list[tuple[Request, int]]:
        """The requests to run next, each with how many tokens it runs from `computed` on, drafts included."""
        while (chunks := self._fill()) is None:
            self._make_room()
        for request, count in chunks:
            self.cache.reserve_marks(request, request.computed + count)
        return chunks

    def room_for_drafts(self, request: Request, most: int) -> int:
        """Sets blocks aside for up to `most` drafts, and returns how many fit."""
        length = len(request.token_ids)
        if request.done or not request.computed == request.wanted == length - 1:
            return 0
        counts = range(min(most, self._limits.context - length), 0, -1)
        return next((count for count in counts if self.cache.reserve(request, length + count)), 0)

    def _fill(self) -> list[tuple[Request, int]] | None:
        """None if a running request lacks room."""
        chunks: list[tuple[Request, int]] = []
        budget = self._limits.tokens
        for request in self.running:
            self.cache.trim(request)
        while budget and (len(chunks) < len(self.running) or self._admit(budget)):
            request = self.running[len(chunks)]
            if request.drafts:
                # Drafts take no row from a request that runs after them.
                del request.drafts[max(budget - len(self.running) + len(chunks), 0) :]
            count = min(budget, len(request.token_ids) - request.computed) + len(request.drafts)
            if not self.cache.reserve(request, request.computed + count):
                return None
            chunks.append((request, count))
            budget -= count
        return chunks

    def _admit(self, budget: int) -> bool:
        request = next(iter(self.waiting), None)
        if request is None or len(self.running) == self._limits.sequences or not self.cache.admit(request, budget):
            return False
        self.reused_tokens += request.computed
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        del self.waiting[request]
        self.running.append(request)
        return True

    def _make_room(self) -> None:
        """No one is preempted for a guess."""
        if any(request.drafts for request in self.running):
            for request in self.running:
                request.drafts = []
            return
        self.remove(youngest := self.running[-1])
        self.waiting[youngest] = None
        self.waiting.move_to_end(youngest, last=False)
        self.preemptions += 1
