"""The HTTP requests under way. Each step's pieces cross from the engine's thread to the event loop in one hand-over."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence

from treadle.runtime.embedder import Pooled
from treadle.runtime.outputs import Piece
from treadle.runtime.requests import Generation
from treadle.runtime.runtime import Runtime
from treadle.server.errors import CLIENT_LEFT, ApiError
from treadle.server.metrics import Metrics
from treadle_common.errors import TreadleError


class Job:
    """What the engine has made so far for one HTTP request. It belongs to the event loop."""

    def __init__(self, requests: Sequence[Generation | Pooled], is_streamed: bool, arrival: float) -> None:
        self.requests, self.is_streamed, self.arrival = requests, is_streamed, arrival
        self.unfinished = len(requests)
        self.has_started = False
        self.pieces: list[Piece] = []
        self.error: ApiError | None = None
        self.reasons: set[str] = set()
        """Why its answers ended."""
        self.changed = asyncio.Event()

    def __str__(self) -> str:
        return f"end={','.join(sorted(self.reasons))}"

    async def take(self) -> list[Piece]:
        """Waits for new pieces, or for each choice's last if the reply is not streamed, or for an error."""
        await self.changed.wait()
        self.changed.clear()
        pieces, self.pieces = self.pieces, []
        return pieces

    def fail(self, error: ApiError) -> None:
        if self.unfinished and not self.error:
            self.error = error
            self.changed.set()


class Jobs:
    def __init__(self, runtime: Runtime, metrics: Metrics) -> None:
        self.failure: BaseException | None = None
        self.refusal: ApiError | None = None
        """Set once no more jobs are taken."""
        self._runtime, self._metrics = runtime, metrics
        self._live: set[Job] = set()
        self._outbox: list[tuple[Job, Piece | Pooled | TreadleError]] = []  # The engine's thread's.

    def start(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._runtime.loop.start(self._after_step, self._on_failure)
        if executor := self._runtime.executor:  # Also when no step is under way, or one on a device never returns.
            watch = executor.ranks.watch
            watch.listen(lambda: self._on_failure(watch.error()))

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """However the block ends, what is unfinished leaves the engine before its next step."""
        if self.refusal:
            job.fail(self.refusal)
            job.reasons.add("error")
        else:
            self._live.add(job)
            for request in job.requests:
                request.emit = lambda event: self._outbox.append((job, event))
            self._runtime.loop.add(job.requests)
        try:
            yield
        finally:
            if job in self._live and job.unfinished:
                self._runtime.engine.cancel(job.requests)
                self._count_ends(job, "cancelled" if job.error is CLIENT_LEFT else "error", job.unfinished)
            self._live.discard(job)
            job.requests = ()  # They refer to the job, and would wait for the garbage collector.

    def fail_all(self, error: ApiError) -> None:
        self.refusal = error
        for job in self._live:
            job.fail(error)

    def _count_ends(self, job: Job, reason: str, count: int) -> None:
        job.reasons.add(reason)
        self._metrics.answers.labels(reason).inc(count)

    def _finish_one(self, job: Job, reason: str) -> None:
        job.unfinished -= 1
        self._count_ends(job, reason, 1)
        if not job.unfinished:
            self._metrics.request.observe(time.monotonic() - job.arrival)
            job.changed.set()

    def _after_step(self, seconds: float | None) -> None:
        self._metrics.load = self._runtime.engine.load()
        if seconds is not None:
            self._metrics.step.observe(seconds)
        if events := self._outbox:
            self._outbox = []
            self._event_loop.call_soon_threadsafe(self._deliver, events)

    def _on_failure(self, error: BaseException) -> None:
        self.failure = error
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            self._event_loop.call_soon_threadsafe(self.fail_all, ApiError("the engine has failed", status=503))

    def _deliver(self, events: list[tuple[Job, Piece | Pooled | TreadleError]]) -> None:
        metrics, tokens = self._metrics, 0
        for job, event in events:
            if job not in self._live:
                continue
            if isinstance(event, TreadleError):
                job.fail(ApiError.of(event))
                continue
            if isinstance(event, Pooled):
                self._finish_one(job, "stop")
                continue
            tokens += event.token_id is not None
            if not job.has_started:
                job.has_started = True
                metrics.first_token.observe(time.monotonic() - job.arrival)
            if event.output:
                self._finish_one(job, event.output.finish_reason)
            if job.is_streamed or event.output:
                job.pieces.append(event)
            if job.is_streamed:
                job.changed.set()
        metrics.generated_tokens.inc(tokens)
