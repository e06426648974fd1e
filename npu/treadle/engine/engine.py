"""The loop's body: schedule, pack, run, hand out logits."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass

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
    """Add requests, and call `step` until they are done. Only `cancel` may be called while a step runs."""

    def __init__(self, run_step: RunStep, limits: Limits) -> None:
        self.scheduler = Scheduler(limits)
        self._run_step, self._limits = run_step, limits
        self._live: dict[Request, None] = {}  # Oldest first.
        self._cancelled: collections.deque[Request] = collections.deque()
        # Left set by a step that Ctrl-C cut short.
        self._stepping = False
        self._receiving: Request | None = None

    def add(self, request: Request) -> None:
        self._live[request] = None
        self.scheduler.add(request)

    def cancel(self, requests: Iterable[Request]) -> None:
        """The next step drops them. Safe from any thread, and from the garbage collector in the middle of a step."""
        self._cancelled.extend(requests)

    @property
    def has_work(self) -> bool:
        """Whether a step would run or drop anything."""
        return bool(self._live)

    def load(self) -> Load:
        s = self.scheduler
        return Load(len(s._running), len(s._waiting), s.pool.available, s.pool.total, s.preemptions, s.reused_tokens)

    def step(self) -> int:
        """Runs one batch, and returns how many tokens it held."""
        if self._stepping:
            self._recover()
        self._stepping = True
        while self._cancelled:
            self._drop(self._cancelled.popleft())
        chunks = self.scheduler.schedule()
        tokens = self._run(chunks) if chunks else 0
        self._stepping = False
        return tokens

    def _run(self, chunks: list[tuple[Request, int]]) -> int:
        step = Step()
        for request, count in chunks:
            start, end, first_row = request.computed, request.computed + count, len(step.token_ids)
            step.output_rows += range(first_row + request.wanted - start, first_row + count)
            step.token_ids += request.token_ids[start:end]
            step.positions += range(start, end)
            step.table_starts += [len(step.page_tables)] * count
            step.page_tables += request.pages
        draws = [r.draw(p + 1) for r, count in chunks for p in range(r.wanted, r.computed + count)]
        step.draws = None if None in draws else [draw for draw in draws if draw]
        logits = self._run_step(step)

        row = 0
        for request, count in chunks:
            self.scheduler.advance(request, count)
            if (outputs := request.computed - request.wanted) > 0:
                self._receiving = request
                try:
                    if logits.ndim == 2:
                        request.receive(logits[row : row + outputs])
                    elif logits[row] < 0:
                        raise TreadleError(NOT_FINITE)
                    else:
                        request.receive_token(int(logits[row]))
                except TreadleError as error:
                    request.error = error
                request.wanted += outputs
                self._receiving = None
                row += outputs
            if request.done:
                self._drop(request)
        return len(step.token_ids)

    def _drop(self, request: Request) -> None:
        self._live.pop(request, None)
        self.scheduler.remove(request)

    def _recover(self) -> None:
        """An interrupt can strike between any two lines, so the cache is started afresh and everyone is recomputed."""
        if self._receiving:
            self._receiving.error = TreadleError("this request was cut short by an interrupt in another call")
            self._receiving = None
        self.scheduler = Scheduler(self._limits)
        self._live = {request: None for request in self._live if not request.done}
        for request in self._live:
            request.pages, request.computed = [], 0
            self.scheduler.add(request)
