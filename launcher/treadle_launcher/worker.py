"""One rank's process: how it is started, and what is known of its end."""

import contextlib
import os
import re
import resource
import signal
import socket

from treadle_common.process_tree import Child, ask, send_signal
from treadle_launcher.outcome import Incident, signal_name
from treadle_launcher.plan import LaunchPlan, Rank

_RANK_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "rank_site")
_DUMP_HEADER = "Fatal Python error: "
_DETAIL_CHARACTERS = 1 << 15


class Worker:
    """A rank of one attempt. `resources` closes what it opens.

    Attributes:
      planned: its part of the plan.
      pid: set by whoever starts it.
      code: its return code (-N for signal N), once it has exited.
      ended_at: when its script was over, which may be well before the process is.
      traceback: the exception that ended its script.
    """

    def __init__(self, plan: LaunchPlan, rank: Rank, resources: contextlib.ExitStack) -> None:
        self.rank = rank.rank
        self.pid = 0
        self.code: int | None = None
        self.ended_at: float | None = None
        self.traceback = ""
        # Only the terminal's foreground group may read from it, so a lone rank stays in the launcher's.
        self.shares_terminal = plan.world_size == 1 and os.isatty(0)
        self._plan = plan
        self.planned = rank
        self._resources = resources
        self._reports: int | None = None
        self._report = b""
        self._stopped = False

    def prepare(self, stdout: int, stderr: int, restarts: int, until_started: contextlib.ExitStack) -> Child:
        """Says how to start the process. `until_started` closes the descriptors that only the process needs."""
        stdin = os.dup(0) if self.rank == 0 else os.open(os.devnull, os.O_RDONLY)
        environment = {**self._plan.environment, **self._plan.variables(self.planned, restarts)}
        keep: tuple[int, ...] = ()
        if self._plan.interpreter:
            self._reports, report = os.pipe()
            os.set_blocking(self._reports, False)
            self._resources.callback(os.close, self._reports)
            keep = (report,)
            environment["TREADLE_REPORT_FD"] = str(report)
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_RANK_SITE, environment.get("PYTHONPATH")]))
        command = self._plan.command
        if logs := self._plan.torchrun_logs:
            local_rank = self._plan.local_rank(self.planned)
            logs.rank_folder(local_rank, restarts).mkdir(parents=True, exist_ok=True)
            command = [re.sub(r"\$\{local_rank\}|\$local_rank\b", str(local_rank), each) for each in command]
        for descriptor in (stdin, stdout, stderr, *keep):
            until_started.callback(os.close, descriptor)
        group = os.getpgrp() if self.shares_terminal else 0
        return Child(command, environment, (stdin, stdout, stderr), keep, self.planned.cores, group)

    @property
    def failed(self) -> bool:
        """Whether the job is known to be lost. A lone rank is left to finish, as it may be in a post-mortem."""
        return bool(self.code) or (self.code is None and bool(self.traceback) and self._plan.world_size > 1)

    def read_report(self) -> None:
        """Takes in what rank_site/sitecustomize.py has written."""
        with contextlib.suppress(BlockingIOError):
            while self._reports is not None:
                data = os.read(self._reports, 1 << 16)
                self._report += data
                if data.endswith(b"\0"):
                    when, _, text = self._report[:-1].decode().partition(" ")
                    self.ended_at, self.traceback = float(when), text.rstrip()
                elif data:
                    continue
                self._reports = None

    def exited(self, code: int, when: float) -> None:
        """Notes the end of the process."""
        self.read_report()
        self.code, self.ended_at = code, self.ended_at or when

    def send(self, number: int, *, group: bool) -> None:
        """Signals the rank, and with `group` the processes that it started. Once it has exited, its id is not ours."""
        if self.code is None:
            send_signal(-self.pid if group and not self.shares_terminal else self.pid, number)

    def stop(self, number: int) -> list[int]:
        """Asks the running rank to end, and returns the processes that were signalled."""
        self._stopped |= self.ended_at is None
        if number == signal.SIGABRT:
            with contextlib.suppress(OSError):  # The stack is wanted, not a core file.
                resource.prlimit(self.pid, resource.RLIMIT_CORE, (0, 0))
        asked = []
        if number == signal.SIGABRT and not self._plan.interpreter:
            self.send(number, group=True)  # Any process under the program may be the one with a stack to show.
        else:
            asked = ask(self.pid, number)
        self.send(signal.SIGCONT, group=True)
        return asked

    def incident(self, stderr: str, *, killed: bool) -> Incident | None:
        """What there is to say of the rank once it has exited. `killed` says that the launcher had to use SIGKILL."""
        assert self.code is not None
        assert self.ended_at is not None
        code = self.code
        if not code and not self._stopped:
            return None
        summary = f"killed by {signal_name(-code)}" if code < 0 else f"exit code {code}"
        by_us = killed and code == -signal.SIGKILL
        if self._stopped:
            summary = f"stopped by the launcher ({summary})"
        elif self.traceback and code < 0:
            code, summary = 1, "an exception, after which it " + ("hung" if by_us else f"was {summary}")
        elif code == -signal.SIGKILL and not by_us:
            summary += " (if nobody sent that, the machine ran out of memory)"
        return Incident(
            kind="stopped" if self._stopped or (by_us and not self.traceback) else "failed",
            time=self.ended_at,
            host=socket.gethostname(),
            exit_code=128 - code if code < 0 else code,
            summary=summary,
            rank=self.rank,
            detail=(self.traceback or _last_words(stderr))[-_DETAIL_CHARACTERS:],
        )


def _last_words(stderr: str) -> str:
    """faulthandler's dump, or a recent traceback, or else the last few lines."""
    if _DUMP_HEADER in stderr:
        lines = stderr[stderr.rindex(_DUMP_HEADER) :].splitlines()[1:]
        return "\n".join(line for line in lines if line and not line.startswith("Extension modules: "))
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in stderr.rstrip().split("\n")[-100:]]
    starts = [index for index, line in enumerate(lines) if line.endswith("Traceback (most recent call last):")]
    return "\n".join(lines[starts[-1] if starts else -10 :])
