"""The loop's body: schedule, pack, run, hand out logits, draft."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from treadle.engine.drafting import Drafter, Progress
from treadle.engine.request import Request
from treadle.engine.sampler import NOT_FINITE
from treadle.engine.scheduler import Scheduler
from treadle.step import Limits, RunStep, Step
from treadle_common.errors import TreadleError


@dataclass(frozen=True)
class Load:
    """What the engine holds now, and two running totals."""

    running: int
    waiting: int
    free_pages: int
    pages: int
    preemptions: int
    reused_tokens: int


class Engine:
    """Add requests, and call `step` until they are done. Only `cancel` may be called while a step runs.

    Each replica has a cache of its own, and so a scheduler of its own.
    """

    def __init__(self, run_step: RunStep, limits: Limits, replicas: int = 1, drafter: Drafter | None = None) -> None:
        self.steps = self.drafted = self.accepted = 0
        self._run_step, self._limits, self._drafter = run_step, limits, drafter
        self._schedulers = [Scheduler(limits) for _ in range(replicas)]
        self._live: dict[Request, None] = {}  # Oldest first.
        self._cancelled: collections.deque[Request] = collections.deque()
        # Left set by a step that Ctrl-C cut short.
        self._stepping = False
        self._receiving: Request | None = None

    def add(self, request: Request) -> None:
        loads = [scheduler.running + scheduler.waiting for scheduler in self._schedulers]
        request.replica = loads.index(min(loads))
        self._live[request] = None
        self._schedulers[request.replica].add(request)

    def cancel(self, requests: Iterable[Request]) -> None:
        """The next step drops them. Safe from any thread, and from the garbage collector in the middle of a step."""
        self._cancelled.extend(requests)

    @property
    def has_work(self) -> bool:
        """Whether a step would run or drop anything."""
        return bool(self._live)

    def load(self) -> Load:
        each = [
            (s.running, s.waiting, s.pool.available, s.pool.total, s.preemptions, s.reused_tokens)
            for s in self._schedulers
        ]
        return Load(*map(sum, zip(*each, strict=True)))

    def step(self) -> int:
        """Runs one batch, and returns how many tokens it held."""
        if self._stepping:
            self._recover()
        self._stepping = True
        while self._cancelled:
            self._drop(self._cancelled.popleft())
        chunks = [chunk for scheduler in self._schedulers for chunk in scheduler.schedule()]
        tokens = self._run(chunks) if chunks else 0
        self._stepping = False
        return tokens

    def _run(self, chunks: list[tuple[Request, int]]) -> int:
        step, outputs = Step(replica_tokens=[0] * len(self._schedulers)), []
        draws: list[Any] = []
        for request, count in chunks:
            start, end = request.computed, request.computed + count
            outputs.append(max(end - request.wanted, 0))
            step.append(
                request.replica, request.token_ids[start:end] + request.drafts, start, request.pages, outputs[-1]
            )
            draws += map(request.draw, range(request.wanted + 1, end + 1))
        step.draws = None if None in draws else draws
        results = self._run_step(step)
        self.steps += 1

        row, batch = 0, []
        for (request, count), rows in zip(chunks, outputs, strict=True):
            scheduler, start = self._schedulers[request.replica], request.computed
            count -= self._hand_out(request, results[row : row + rows]) if rows else 0
            scheduler.advance(request, count)
            row += rows
            if self._drafter:
                batch.append(Progress(request, start, scheduler.room_for_drafts(request, self._drafter.next_n)))
        if self._drafter:
            self._drafter.draft(batch)
        for request, _ in chunks:
            if request.done:
                self._drop(request)
        return len(step.token_ids)

    def _hand_out(self, request: Request, results: Any) -> int:
        """A draft's row counts only if the request chose that draft itself. Returns how many drafts failed."""
        drafts, request.drafts = request.drafts, []
        certain, accepted = len(results) - len(drafts), 0
        self._receiving = request
        try:
            self._give(request, results[:certain])
            while accepted < len(drafts) and not request.done and request.token_ids[-1] == drafts[accepted]:
                accepted += 1
                self._give(request, results[certain + accepted - 1 : certain + accepted])
        except TreadleError as error:
            request.error = error
        self._receiving = None
        self.drafted += len(drafts)
        self.accepted += accepted
        return len(drafts) - accepted

    def _give(self, request: Request, results: Any) -> None:
        if results.ndim == 2:
            request.receive(results)
        elif results[0] < 0:
            raise TreadleError(NOT_FINITE)
        else:
            request.receive_token(int(results[0]))
        request.wanted += len(results)

    def _drop(self, request: Request) -> None:
        self._live.pop(request, None)
        self._schedulers[request.replica].remove(request)

    def _recover(self) -> None:
        """An interrupt can strike between any two lines, so the cache is started afresh and everyone is recomputed."""
        if self._receiving:
            self._receiving.error = TreadleError("this request was cut short by an interrupt in another call")
            self._receiving = None
        self._schedulers = [Scheduler(self._limits) for _ in self._schedulers]
        self._live = {request: None for request in self._live if not request.done}
        for request in self._live:
            request.pages, request.drafts, request.computed = [], [], 0
            self._schedulers[request.replica].add(request)
