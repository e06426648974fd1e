"""The engine of a model whose tokens see both ways. A text runs whole, in one step, and nothing outlives that."""

import collections
from collections.abc import Iterable, Sequence

from treadle.backends.step import Chunk, Limits, RunStep, Step, pages_for
from treadle.engine.engine import Load
from treadle.engine.request import Request
from treadle_common.errors import TreadleError


class EncoderEngine:
    """Has the methods of `Engine`, as safe from other threads. Calls take turns, a request at a time."""

    def __init__(self, run_step: RunStep, limits: Limits) -> None:
        self.steps = self.drafted = self.accepted = 0
        self._run_step, self._limits = run_step, limits
        (self._pages,) = limits.blocks.values()
        self._arrived = collections.deque[list[Request]]()
        self._calls: list[collections.deque[Request]] = []

    def add(self, requests: Sequence[Request]) -> None:
        self._arrived.append(list(requests))

    def cancel(self, requests: Iterable[Request]) -> None:
        for request in requests:
            request.is_cancelled = True

    @property
    def has_work(self) -> bool:
        return bool(self._calls or self._arrived)

    def load(self) -> Load:
        waiting = sum(map(len, [*self._calls, *self._arrived]))
        return Load(0, waiting, self._pages, self._pages, preemptions=0, reused_tokens=0)

    def step(self) -> int:
        """Runs one batch, and returns how many tokens it held. A request stays in its queue until it is done."""
        while self._arrived:
            self._calls.append(collections.deque(self._arrived[0]))
            self._arrived.popleft()
        self._drop_finished()
        batch, chunks, page = self._schedule(), [], 0
        for request in batch:
            ids = request.token_ids
            table = range(page, page := page + pages_for(len(ids)))
            chunks.append(Chunk(ids, 0, [table], [None], token_types=request.token_types or [0] * len(ids)))
        if not batch:
            return 0
        for request, output in zip(batch, self._run_step(step := Step(chunks)).rows(), strict=True):
            try:
                request.receive(output)
                request.wanted += 1
            except TreadleError as error:
                request.fail(error)
        self.steps += 1
        self._calls = self._calls[1:] + self._calls[:1]  # The first always has room for a text, however long.
        self._drop_finished()
        return len(step.token_ids)

    def _schedule(self) -> list[Request]:
        batch: list[Request] = []
        room, turns = self._limits.tokens, collections.deque(map(iter, self._calls))
        while turns and len(batch) < self._limits.sequences:
            request = next(call := turns.popleft(), None)
            if request and len(request.token_ids) <= room:
                batch.append(request)
                room -= len(request.token_ids)
                turns.append(call)
        return batch

    def _drop_finished(self) -> None:
        for call in self._calls:
            while call and (call[0].done or call[0].is_cancelled):
                call.popleft()
        self._calls = [call for call in self._calls if call]
