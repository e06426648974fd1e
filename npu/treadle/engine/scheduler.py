"""Chooses each step's tokens: continuous batching, chunked prefill, prefix reuse and preemption."""

import collections

from treadle.backends.step import Limits
from treadle.engine.cache.manager import CacheManager
from treadle.engine.request import Request


class Scheduler:
    """First come, first served within a call. Between calls, seats are shared evenly and a short prompt may overtake.

    No one starves: the oldest running request is never preempted, and the cache holds one whole context for it.
    """

    def __init__(self, limits: Limits, cache: CacheManager) -> None:
        self.cache, self._limits = cache, limits
        self.preemptions = self.reused_tokens = 0
        self.running: list[Request] = []  # Oldest first.
        self.waiting: dict[Request, int | None] = {}
        """Each with how many of its tokens the cache lacked, once that has been asked."""
        self._queues = collections.OrderedDict[int, collections.OrderedDict[Request, None]]()  # By call.

    def add(self, request: Request) -> None:
        self.waiting[request] = self._queues.setdefault(request.call, collections.OrderedDict())[request] = None

    def remove(self, request: Request) -> None:
        """Drops a request, wherever it is, and frees its blocks."""
        if request in self.waiting:
            del self.waiting[request], self._queues[request.call][request]
            if not self._queues[request.call]:
                del self._queues[request.call]
        elif request in self.running:
            self.running.remove(request)
            self.cache.release(request)

    def schedule(self) -> list[tuple[Request, int]]:
        """The requests to run next, each with how many tokens it runs from `computed` on, drafts included."""
        counts = self._reserve()  # First, so that no one is admitted with blocks that these need.
        while self.waiting and self._admit():
            pass
        if self.running != list(counts):
            counts = self._reserve()
        for request, count in counts.items():
            self.cache.reserve_marks(request, request.computed + count)
        return list(counts.items())

    def room_for_drafts(self, request: Request, most: int) -> int:
        """Sets blocks aside for up to `most` drafts, and returns how many fit."""
        length = len(request.token_ids)
        if request.done or not request.computed == request.wanted == length - 1:
            return 0
        # A step gives one token more than it has drafts.
        counts = range(min(most, request.most_tokens - length - 1), 0, -1)
        return next((count for count in counts if self.cache.reserve(request, length + count)), 0)

    def _reserve(self) -> dict[Request, int]:
        """Shares out the step, and makes room for it in the cache. No one is preempted for a guess."""
        while True:
            counts = self._share_step()
            for request in self.running:
                self.cache.trim(request)
            if all(self.cache.reserve(request, request.computed + count) for request, count in counts.items()):
                return counts
            if not any(request.drafts for request in self.running):
                self._preempt(self._victim())
            for request in self.running:
                request.drafts = []

    def _share_step(self) -> dict[Request, int]:
        """Each gets a token. The oldest prompt gets half of the rest, then come far shorter ones, and drafts last."""
        counts, spare = dict.fromkeys(self.running, 1), self._limits.tokens - len(self.running)
        if prompts := [request for request in self.running if request.remaining > 1]:
            in_turn = sorted(prompts, key=lambda request: min(2 * request.remaining, prompts[0].remaining))
            for request, most in [(prompts[0], spare - spare // 2), *((request, spare) for request in in_turn)]:
                more = min(most, spare, request.remaining - counts[request])
                counts[request] += more
                spare -= more
        for request in self.running:
            if request.drafts:
                del request.drafts[spare:]
                counts[request] += len(request.drafts)
                spare -= len(request.drafts)
        return counts

    def _admit(self) -> bool:
        """Seats the next request of the call with the fewest seats. Calls with as many take turns."""
        seats = self._seats()
        if not (in_turn := sorted(self._candidates(), key=lambda request: seats[request.call])):
            return False
        if self._seat(in_turn[0]):
            return True
        # While it waits for older calls anyway, short ones may pass. After that it would starve.
        passing = (each for each in in_turn[1:] if not seats[each.call] and self._is_short(each))
        may_pass = any(each.call < in_turn[0].call for each in self.running)
        return may_pass and (short := next(passing, None)) is not None and self._seat(short)

    def _seat(self, request: Request) -> bool:
        """It may take a seat from a call with two more, and if it is short, blocks too."""
        most_seats = min(self._limits.sequences, self._limits.tokens)
        while (is_full := len(self.running) == most_seats) or not self.cache.admit(request, self._limits.tokens):
            seats, victim = self._seats(), self._victim()
            if seats[victim.call] < seats[request.call] + 2 or not (is_full or self._is_short(request)):
                return False
            self._preempt(victim)
        self._queues.move_to_end(request.call)
        self.reused_tokens += request.computed
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        self.remove(request)
        self.running.append(request)
        return True

    def _candidates(self) -> list[Request]:
        """While prompts fill the step, only a far shorter one joins. An equal one may yet find its start cached."""
        heads = [next(iter(queue)) for queue in self._queues.values()]
        if not len(self.running) < sum(request.remaining for request in self.running) >= self._limits.tokens:
            return heads
        longest = max(self.running, key=lambda request: request.remaining)
        return [each for each in heads if each.call != longest.call and 2 * self._cost(each) <= longest.remaining]

    def _cost(self, request: Request) -> int:
        cost = self.waiting[request] = self.waiting[request] or len(request.token_ids) - self.cache.find(request)
        return cost

    def _is_short(self, request: Request) -> bool:
        return self._cost(request) <= self._limits.tokens

    def _seats(self) -> collections.Counter[int]:
        return collections.Counter(request.call for request in self.running)

    def _victim(self) -> Request:
        """The youngest of the call with the most seats."""
        seats = self._seats()
        return max(reversed(self.running), key=lambda request: seats[request.call])

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self.add(request)
        self._queues[request.call].move_to_end(request, last=False)
        if request.call not in self._seats():
            self._queues.move_to_end(request.call, last=False)
        self.preemptions += 1
