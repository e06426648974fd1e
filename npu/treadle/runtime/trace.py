"""A timeline in Chrome's trace format, which Perfetto opens."""

import functools
import json
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from treadle.backends.interface import Backend
from treadle.backends.step import RunStep
from treadle_common import atomic
from treadle_common.errors import UserError

P = ParamSpec("P")
T = TypeVar("T")

_MOST_SPANS = 200_000
_SET_UP = ("vector", "table", "matrix", "adopt", "adapted", "cache", "require", "prepare")
_OPERATORS = [name for name, each in vars(Backend).items() if callable(each) and name[0] != "_" and name not in _SET_UP]


class Trace:
    """Keeps the first spans in memory. They are written by `save`, and when the trace is dropped or Python exits."""

    def __init__(self, folder: Path, rank: int) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot make {folder} for the trace ({error.strerror}); change output_path") from error
        path, self._rank = folder.absolute() / f"trace.rank{rank}.json", rank
        self._events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        ]
        self.save = functools.partial(_write, path, self._events)
        weakref.finalize(self, self.save)
        logging.getLogger("treadle").info("the trace goes to %s", path)

    def instrument(self, groups: Iterable[object], backend: object | None) -> None:
        """A replayed step is one call, so a backend's operators show only when they run one by one."""
        spans = [(group, name) for group in groups for name in ("all_to_all", "all_reduce")]
        for owner, name in spans + [(backend, name) for name in _OPERATORS if backend]:
            setattr(owner, name, self._wrap(name, getattr(owner, name)))

    def wrap_step(self, name: str, run_step: RunStep) -> RunStep:
        return self._wrap(name, run_step, lambda step: {"tokens": len(step.token_ids), "outputs": len(step.draws)})

    def _wrap(self, name: str, function: Callable[P, T], details: Callable[P, Any] | None = None) -> Callable[P, T]:
        def timed(*arguments: P.args, **keywords: P.kwargs) -> T:
            start = time.time_ns()  # The wall clock, so that the ranks' traces line up.
            result = function(*arguments, **keywords)
            if len(self._events) < _MOST_SPANS:
                span = {"ph": "X", "name": name, "ts": start // 1000, "dur": time.time_ns() // 1000 - start // 1000}
                place = {"pid": self._rank, "tid": threading.get_native_id()}
                self._events.append(span | place | {"args": details(*arguments, **keywords) if details else {}})
            return result

        return timed


def _write(path: Path, events: list[dict[str, Any]]) -> None:
    with atomic.replacing(path) as draft:
        draft.write_text(json.dumps({"traceEvents": events}))
