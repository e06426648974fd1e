"""The loop's body: schedule, pack, run, hand out, draft."""

import collections
import itertools
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from treadle.backends.step import Chunk, Limits, Logits, RunStep, Step
from treadle.engine.cache.manager import CacheManager
from treadle.engine.drafting.drafter import Drafter, Progress
from treadle.engine.request import Request
from treadle.engine.scheduler import Scheduler
from treadle_common.errors import TreadleError


@dataclass(frozen=True)
class Load:
    """What the engine holds now, and two running totals. The blocks of all groups count alike."""

    running: int
    waiting: int
    free_blocks: int
    blocks: int
    preemptions: int
    reused_tokens: int


class Engine:
    """Add requests, and call `step` until they are done. Each replica has a cache, and so a scheduler, of its own.

    `add` and `cancel` are safe from any thread, and from the garbage collector in the middle of a step.
    """

    def __init__(
        self,
        run_step: RunStep,
        limits: Limits,
        replicas: int = 1,
        drafter: Drafter | None = None,
        message_ends: Set[int] = frozenset(),
    ) -> None:
        self.steps = self.drafted = self.accepted = 0
        self._run_step, self._drafter = run_step, drafter
        self._limits, self._message_ends = limits, message_ends
        self._schedulers = self._new_schedulers(replicas)
        self._calls = itertools.count()
        self._live: dict[Request, None] = {}  # Oldest first.
        self._arrived, self._cancelled = collections.deque[Request](), collections.deque[Request]()
        # Left set by a step that Ctrl-C cut short.
        self._stepping = False
        self._receiving: Request | None = None

    def add(self, requests: Sequence[Request]) -> None:
        call = next(self._calls)
        for request in requests:
            request.call = call
        self._arrived.extend(requests)

    def cancel(self, requests: Iterable[Request]) -> None:
        """The next step drops them."""
        for request in requests:
            request.is_cancelled = True
            self._cancelled.append(request)

    @property
    def has_work(self) -> bool:
        """Whether a step would run or drop anything."""
        return bool(self._live or self._arrived)

    def load(self) -> Load:
        schedulers = self._schedulers
        pools = [group.pool for each in schedulers for group in each.cache.groups]
        return Load(
            running=sum(len(each.running) for each in schedulers),
            waiting=sum(len(each.waiting) for each in schedulers) + len(self._arrived),
            free_blocks=sum(pool.available for pool in pools),
            blocks=sum(pool.total for pool in pools),
            preemptions=sum(each.preemptions for each in schedulers),
            reused_tokens=sum(each.reused_tokens for each in schedulers),
        )

    def step(self) -> int:
        """Runs one batch, and returns how many tokens it held."""
        if self._stepping:
            self._recover()
        self._stepping = True
        while self._cancelled:
            self._drop(self._cancelled[0])
            self._cancelled.popleft()
        while self._arrived:
            if not (self._arrived[0].is_cancelled or self._arrived[0] in self._live):
                self._enqueue(self._arrived[0])
            self._arrived.popleft()
        scheduled = [each for scheduler in self._schedulers for each in scheduler.schedule()]
        tokens = self._run(scheduled) if scheduled else 0
        self._stepping = False
        return tokens

    def _run(self, scheduled: list[tuple[Request, int]]) -> int:
        step = Step([self._chunk(request, request.computed + count) for request, count in scheduled])
        outputs, batch = iter(self._run_step(step).rows()), []
        self.steps += 1
        for (request, count), chunk in zip(scheduled, step.chunks, strict=True):
            scheduler = self._schedulers[request.replica]
            scheduler.cache.advance(request, count - self._hand_out(request, [next(outputs) for _ in chunk.draws]))
            if self._drafter:
                room = scheduler.room_for_drafts(request, self._drafter.next_n)
                batch.append(Progress(request, chunk.start, room, scheduler.cache))
        if self._drafter:
            self._drafter.draft(batch)
        for request, _ in scheduled:
            if request.done:
                self._drop(request)
        return len(step.token_ids)

    def _chunk(self, request: Request, end: int) -> Chunk:
        start, draws = request.computed, [*map(request.draw, range(request.wanted + 1, end + 1))]
        tables = self._schedulers[request.replica].cache.tables(request, start, end)
        return Chunk(
            request.token_ids[start:end] + request.drafts, start, tables, draws, request.replica, request.adapter
        )

    def _hand_out(self, request: Request, outputs: Sequence[Logits | int]) -> int:
        """A draft's output counts only if the request chose that draft itself. Returns how many drafts failed."""
        drafts, request.drafts, accepted = request.drafts, [], 0
        self._receiving = request
        try:
            for index, output in enumerate(outputs, len(drafts) - len(outputs)):
                if index >= 0:
                    if request.done or request.token_ids[-1] != drafts[index]:
                        break
                    accepted += 1
                request.receive(output)
                request.wanted += 1
        except TreadleError as error:
            request.fail(error)
        self._receiving = None
        self.drafted += len(drafts)
        self.accepted += accepted
        return len(drafts) - accepted

    def _new_schedulers(self, count: int) -> list[Scheduler]:
        return [Scheduler(self._limits, CacheManager(self._limits, self._message_ends)) for _ in range(count)]

    def _enqueue(self, request: Request) -> None:
        loads = [len(scheduler.running) + len(scheduler.waiting) for scheduler in self._schedulers]
        request.replica = loads.index(min(loads))
        self._live[request] = None
        self._schedulers[request.replica].add(request)

    def _drop(self, request: Request) -> None:
        self._live.pop(request, None)
        self._schedulers[request.replica].remove(request)

    def _recover(self) -> None:
        """An interrupt can strike between any two lines, so the cache is started afresh and everyone is recomputed."""
        if self._receiving:
            self._receiving.fail(TreadleError("this request was cut short by an interrupt in another call"))
            self._receiving = None
        self._schedulers = self._new_schedulers(len(self._schedulers))
        self._live = {request: None for request in self._live if not request.done}
        for request in self._live:
            request.drafts = []
            self._enqueue(request)
