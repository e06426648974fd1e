"""Steps the engine on a thread of its own. Each step's tokens cross to the event loop in one hand-over."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from treadle.engine.engine import Engine
from treadle.server.answers import Answer, Delta, Outbox
from treadle.server.errors import CLIENT_LEFT, ApiError
from treadle.server.metrics import Metrics


class Job:
    """What the engine has made so far for one HTTP request. It belongs to the event loop."""

    def __init__(self, answers: Sequence[Answer], is_streamed: bool, arrival: float) -> None:
        self.answers, self.is_streamed, self.arrival = answers, is_streamed, arrival
        self.unfinished = len(answers)
        self.has_started = False
        self.deltas: list[Delta] = []
        self.error: ApiError | None = None
        self.changed = asyncio.Event()

    async def take(self) -> list[Delta]:
        """Waits for new deltas, or for all of them if the reply is not streamed, or for an error."""
        await self.changed.wait()
        self.changed.clear()
        deltas, self.deltas = self.deltas, []
        return deltas

    def fail(self, error: ApiError) -> None:
        if self.unfinished and not self.error:
            self.error = error
            self.changed.set()


class Worker:
    """Its public methods are the event loop's. Only the thread touches the engine, `outbox` and `_live`."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.outbox: Outbox = []
        self.failure: BaseException | None = None
        self.refusal: ApiError | None = None
        """Set once no more jobs are taken."""
        self._engine, self._metrics = engine, metrics
        self._jobs: dict[Answer, Job] = {}
        self._live: set[Answer] = set()
        # Cancellations queue behind additions, so that neither can overtake the other.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._waiting_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self, patience: float) -> None:
        self._inbox.put(None)
        self._thread.join(patience)

    def seconds_without_progress(self) -> float:
        """0 while there is nothing to do."""
        since = self._waiting_since
        return 0.0 if since is None else time.monotonic() - since

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """However the block ends, what is unfinished leaves the engine before its next step."""
        if self.refusal:
            job.fail(self.refusal)
        else:
            self._jobs.update(dict.fromkeys(job.answers, job))
            self._inbox.put(functools.partial(self._add, job.answers))
        try:
            yield
        finally:
            if unfinished := [answer for answer in job.answers if self._jobs.pop(answer, None)]:
                self._inbox.put(functools.partial(self._cancel, unfinished))
                self._metrics.answers.labels("cancelled" if job.error is CLIENT_LEFT else "error").inc(len(unfinished))

    def fail_all(self, error: ApiError) -> None:
        self.refusal = error
        for job in self._jobs.values():
            job.fail(error)

    def _deliver(self, deltas: Outbox, failed: list[Answer]) -> None:
        metrics, tokens = self._metrics, 0
        for answer, delta in deltas:
            if (job := self._jobs.get(answer)) is None:
                continue
            job.deltas.append(delta)
            tokens += delta.token_id is not None
            if not job.has_started:
                job.has_started = True
                metrics.first_token.observe(time.monotonic() - job.arrival)
            if delta.finish_reason:
                del self._jobs[answer]
                job.unfinished -= 1
                metrics.answers.labels(delta.finish_reason).inc()
                if not job.unfinished:
                    metrics.request.observe(time.monotonic() - job.arrival)
            if job.is_streamed or not job.unfinished:
                job.changed.set()
        metrics.generated_tokens.inc(tokens)
        for answer in failed:
            if answer.error and (job := self._jobs.get(answer)):
                job.fail(ApiError.of(answer.error))

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self._step()
        except BaseException as error:  # Whatever it was, no step follows, and nobody may be left waiting.
            self.failure = error
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self.fail_all, ApiError("the engine has failed", status=503))

    def _read_inbox(self) -> bool:
        """Waits until there is work. False means stop."""
        while not (self._engine.has_work and self._inbox.empty()):
            if not self._engine.has_work:
                self._waiting_since = None
            if (order := self._inbox.get()) is None:
                return False
            order()
            self._metrics.load = self._engine.load()
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
        return True

    def _add(self, answers: Sequence[Answer]) -> None:
        self._live.update(answers)
        for answer in answers:
            self._engine.add(answer)

    def _cancel(self, answers: Sequence[Answer]) -> None:
        self._live.difference_update(answers)
        self._engine.cancel(answers)

    def _step(self) -> None:
        start = time.monotonic()
        if self._engine.step():
            self._waiting_since = end = time.monotonic()
            self._metrics.step.observe(end - start)
        self._metrics.load = self._engine.load()
        deltas, failed = self.outbox.copy(), [answer for answer in self._live if answer.error]
        self.outbox.clear()
        self._live.difference_update(failed, [answer for answer, delta in deltas if delta.finish_reason])
        if deltas or failed:
            self._loop.call_soon_threadsafe(self._deliver, deltas, failed)
