"""The loop's body: schedule, pack, run, hand out, draft."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from treadle.backends.step import Chunk, Late, Limits, Logits, Result, RunStep, Step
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


class _Batch(NamedTuple):
    """A step that the backend has been given, with the request of each chunk."""

    requests: list[Request]
    step: Step
    result: Result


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
        self._ahead: _Batch | None = None  # Launched by one `step` for the next to finish.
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
        """Finishes one batch, and returns how many tokens it held. If the backend answers late, the next is begun."""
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
        batch, self._ahead = self._ahead, None
        if not batch or self._live.keys().isdisjoint(batch.requests):
            batch = self._launch(self._schedule())
        if batch:
            # A drafter needs a step's tokens before the next step can be planned.
            (self._overlap if isinstance(batch.result, Late) and not self._drafter else self._finish)(batch)
        self._stepping = False
        return len(batch.step.token_ids) if batch else 0

    def _schedule(self) -> list[tuple[Request, int]]:
        return [each for scheduler in self._schedulers for each in scheduler.schedule()]

    def _launch(self, scheduled: list[tuple[Request, int]]) -> _Batch | None:
        if not scheduled:
            return None
        step = Step([self._chunk(request, request.computed + count) for request, count in scheduled])
        return _Batch([request for request, _ in scheduled], step, self._run_step(step))

    def _finish(self, batch: _Batch) -> None:
        progress = []
        for request, chunk, outputs in self._answers(batch):
            scheduler = self._schedulers[request.replica]
            scheduler.cache.advance(request, len(chunk.token_ids) - self._hand_out(request, outputs))
            if self._drafter:
                room = scheduler.room_for_drafts(request, self._drafter.next_n)
                progress.append(Progress(request, chunk.start, room, scheduler.cache))
        if self._drafter:
            self._drafter.draft(progress)
        self._drop_done(batch)

    def _overlap(self, batch: _Batch) -> None:
        """Plans the next step while the device runs this one. If the device draws all the tokens, launches it too.

        A request that then stops has a token too many under way. That one is never counted as cached, and whoever gets
        its blocks writes them in a later step.
        """
        self._presume(batch)
        scheduled, needs_host = self._schedule(), None in batch.step.draws
        if not needs_host:
            self._ahead = self._launch(scheduled)
        _remove_stand_ins(batch.requests)
        for request, _, outputs in self._answers(batch):
            self._hand_out(request, outputs)
        self._drop_done(batch)
        if needs_host:
            self._ahead = self._launch([(request, count) for request, count in scheduled if not request.done])

    def _presume(self, batch: _Batch) -> None:
        """Leaves the requests as the step will, unless they stop early, with stand-ins for their new tokens."""
        drawn = 0
        for request, chunk in zip(batch.requests, batch.step.chunks, strict=True):
            if request in self._live:
                scheduler = self._schedulers[request.replica]
                scheduler.cache.advance(request, len(chunk.token_ids))
                if not request.remaining and len(request.token_ids) + 1 < request.most_tokens:
                    request.token_ids.append(~drawn)
                elif not request.remaining:
                    scheduler.remove(request)
            drawn += len(chunk.draws)

    def _answers(self, batch: _Batch) -> Iterator[tuple[Request, Chunk, list[Logits | int]]]:
        """Waits for the outputs, and gives those of the requests that have not left since the launch."""
        rows = iter(batch.result.rows())
        self.steps += 1
        for request, chunk in zip(batch.requests, batch.step.chunks, strict=True):
            outputs = [next(rows) for _ in chunk.draws]
            if request in self._live:
                yield request, chunk, outputs

    def _chunk(self, request: Request, end: int) -> Chunk:
        start, wanted = request.computed, request.wanted + request.has_stand_in
        draws = [*map(request.draw, range(wanted + 1, end + 1))]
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

    def _drop_done(self, batch: _Batch) -> None:
        for request in batch.requests:
            if request.done:
                self._drop(request)

    def _recover(self) -> None:
        """An interrupt can strike between any two lines, so the cache is started afresh and everyone is recomputed."""
        if self._receiving:
            self._receiving.fail(TreadleError("this request was cut short by an interrupt in another call"))
            self._receiving = None
        _remove_stand_ins(self._live)
        self._ahead, self._schedulers = None, self._new_schedulers(len(self._schedulers))
        self._live = {request: None for request in self._live if not request.done}
        for request in self._live:
            request.drafts = []
            self._enqueue(request)


def _remove_stand_ins(requests: Iterable[Request]) -> None:
    for request in requests:
        if request.has_stand_in:
            request.token_ids.pop()
