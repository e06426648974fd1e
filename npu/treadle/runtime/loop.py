"""The one loop that steps the engine: on its callers' threads or, for a server, on a thread of its own."""

import collections
import threading
import time
from collections.abc import Callable, Generator, Sequence

from treadle.engine.encoder import EncoderEngine
from treadle.engine.engine import Engine
from treadle.engine.request import Request


class Loop:
    def __init__(self, engine: Engine | EncoderEngine) -> None:
        self.busy_since: float | None = None
        """When the step that is under way began."""
        self._engine, self._lock = engine, threading.Lock()
        self._has_news, self._is_stopping = threading.Event(), False

    def add(self, requests: Sequence[Request]) -> None:
        self._engine.add(requests)
        self._has_news.set()

    def run(self, requests: Sequence[Request], raises: bool = True) -> Generator[None, None, None]:
        """Steps until the requests are done, and yields after each step. Closing it cancels what is unfinished."""
        unfinished = collections.deque(requests)
        try:
            self._engine.add(requests)
            while unfinished:
                with self._lock:
                    if not unfinished[0].done:
                        self._step()
                    while unfinished and unfinished[0].done:
                        if (error := unfinished.popleft().error) and raises:
                            raise error
                yield
        finally:
            self._engine.cancel(unfinished)

    def start(self, after_step: Callable[[float | None], None], on_failure: Callable[[BaseException], None]) -> None:
        """Steps whenever something has been added. `after_step` is given the step's seconds, unless it ran nothing."""

        def serve() -> None:
            try:
                while not self._is_stopping and self._has_news.wait():
                    self._has_news.clear()
                    while self._engine.has_work and not self._is_stopping:
                        with self._lock:
                            after_step(self._step())
            except BaseException as error:  # Whatever it was, no step follows, and nobody may be left waiting.
                on_failure(error)

        self._thread = threading.Thread(target=serve, name="engine", daemon=True)
        self._thread.start()

    def stop(self, patience: float) -> None:
        self._is_stopping = True
        self._has_news.set()
        self._thread.join(patience)

    def _step(self) -> float | None:
        self.busy_since = start = time.monotonic()
        tokens, self.busy_since = self._engine.step(), None
        return time.monotonic() - start if tokens else None
