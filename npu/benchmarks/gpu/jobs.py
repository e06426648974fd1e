"""Jobs that load and compile side by side, each in a process group, and that take turns to measure alone."""

import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import traceback
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Record = dict[str, Any]
_LONGEST_TURN = 45


class Link:
    """A job's line to the run."""

    def __init__(self, pipe: multiprocessing.connection.Connection) -> None:
        self._pipe = pipe

    def report(self, kind: str, **fields: object) -> None:
        self._pipe.send({"kind": kind, **fields})

    def follow_with(self, work: "Work") -> None:
        """Has the job go on in a new process when this one ends. A fault on the device spoils a process for good."""
        self.report("follow", work=work)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Every other job is stopped meanwhile."""
        self.report("turn")
        self._pipe.recv()
        try:
            yield
        finally:
            self.report("turn_over")


Work = Callable[[Link], None]


@dataclass(frozen=True)
class Job:
    name: str
    work: Work
    after: Collection[str] = ()
    """It starts once none of these is left, whether or not they succeeded."""
    niceness: int = 0
    environment: Mapping[str, str] = field(default_factory=dict)


class _Running:
    def __init__(self, job: Job, work: Work, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.job, self.next_work, self.has_failed = job, None, False
        self.process = context.Process(target=_main, args=(job, work, theirs, log))
        self.process.start()
        theirs.close()

    def signal(self, number: int) -> None:
        assert self.process.pid
        for send in (os.killpg, os.kill):  # It may not have made its group yet.
            with contextlib.suppress(ProcessLookupError):
                send(self.process.pid, number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.join()


def _main(job: Job, work: Work, pipe: multiprocessing.connection.Connection, log: Path) -> None:
    os.setpgid(0, 0)
    os.nice(job.niceness)
    os.environ.update(job.environment)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    link = Link(pipe)
    try:
        work(link)
    except Exception:
        link.report("error", text=traceback.format_exc())
    link.report("end")


def run(jobs: Sequence[Job], seconds: float, log: Path) -> Generator[Record, None, None]:
    """What the jobs report, each record with its `job` and the second `at` which it came.

    Of the kind `state`, the last for each job says how it ended.
    """
    start, waiting, running = time.monotonic(), list(jobs), dict[str, _Running]()
    queue, turn_ends = collections.deque[_Running](), None

    def record(job: Job, kind: str, **fields: object) -> Record:
        return {"job": job.name, "at": round(time.monotonic() - start, 1), "kind": kind, **fields}

    def end_turn(own: _Running) -> None:
        nonlocal turn_ends
        if queue and queue[0] is own:
            turn_ends = None
            for each in running.values():
                each.signal(signal.SIGCONT)
        if own in queue:
            queue.remove(own)

    def end(own: _Running, state: str) -> Record:
        own.end()
        del running[own.job.name]
        end_turn(own)
        if own.next_work:
            running[own.job.name] = _Running(own.job, own.next_work, log)
        return record(own.job, "state", state="running" if own.next_work else state)

    try:
        while (waiting or running) and (left := start + seconds - time.monotonic()) > 0:
            unfinished = {*running, *(job.name for job in waiting)}
            for job in [job for job in waiting if unfinished.isdisjoint(job.after)]:
                waiting.remove(job)
                running[job.name] = _Running(job, job.work, log)
                yield record(job, "state", state="running")
            if queue and turn_ends is None:
                for each in running.values():
                    each.signal(signal.SIGCONT if each is queue[0] else signal.SIGSTOP)
                turn_ends = time.monotonic() + _LONGEST_TURN
                with contextlib.suppress(BrokenPipeError):
                    queue[0].pipe.send(None)
            if turn_ends and time.monotonic() > turn_ends:
                yield end(queue[0], f"killed after {_LONGEST_TURN} s of measuring")
                continue
            # A stopped job may be half way through a message.
            pipes = {each.pipe: each for each in ([queue[0]] if turn_ends else running.values())}
            ready = multiprocessing.connection.wait(pipes, min(left, 1))
            for own in (each for pipe, each in pipes.items() if pipe in ready):
                try:
                    message = own.pipe.recv()
                except (EOFError, OSError):
                    own.process.join(1)
                    yield end(own, f"crashed with exit code {own.process.exitcode}")
                    continue
                match message["kind"]:
                    case "turn":
                        queue.append(own)
                    case "turn_over":
                        end_turn(own)
                    case "follow":
                        own.next_work = message["work"]
                    case "end":
                        yield end(own, "failed" if own.has_failed else "done")
                    case _:
                        own.has_failed |= message["kind"] == "error"
                        yield record(own.job, **message)
        for job in [*(each.job for each in running.values()), *waiting]:
            yield record(job, "state", state="out of time")
    finally:
        for each in running.values():
            each.signal(signal.SIGKILL)
        for each in running.values():
            each.process.join()
