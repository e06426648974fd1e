"""One attempt: starting this node's ranks, watching them, and ending them all when one thing goes wrong."""

import contextlib
import errno
import math
import select
import signal
import time
from typing import TYPE_CHECKING

from treadle_common.errors import UserError
from treadle_common.process_tree import ProcessTree, ask
from treadle_launcher import routes, signals
from treadle_launcher.outcome import STALL_EXIT_CODE, Incident, job_incident, signal_name
from treadle_launcher.plan import LaunchPlan
from treadle_launcher.relay import Relay
from treadle_launcher.worker import Worker

if TYPE_CHECKING:
    from treadle_launcher.cluster import Cluster

_TICK_SECONDS = 0.05
_SETTLE_SECONDS = 0.25  # Lets ranks that fail together each say why.
_LEFTOVER_SECONDS = 2.0  # For what the ranks leave behind, such as a tracker that frees their shared memory.


def supervise(plan: LaunchPlan, restarts: int, inbox: signals.Signals, cluster: "Cluster | None") -> list[Incident]:
    """Runs the ranks until they and all that they started are gone. Returns what went wrong on this node."""
    with contextlib.ExitStack() as resources:
        return _Attempt(plan, restarts, inbox, cluster, resources).run()


def signalled(number: int) -> Incident:
    """The incident of the launcher's being asked to end."""
    return job_incident("aborted", 128 + number, "")


class _Attempt:
    def __init__(
        self,
        plan: LaunchPlan,
        restarts: int,
        inbox: signals.Signals,
        cluster: "Cluster | None",
        resources: contextlib.ExitStack,
    ) -> None:
        self._plan = plan
        self._inbox = inbox
        self._cluster = cluster
        self._incidents: list[Incident] = []
        self._stop_at = self._kill_at = math.inf
        self._asked: set[int] = set()
        self._stopping = self._killed = self._interrupted = False
        self._resumed_at = 0.0
        self._workers = [Worker(plan, rank, resources) for rank in plan.ranks]
        if self._workers[0].shares_terminal:
            resources.enter_context(inbox.sharing_terminal())
        try:
            self._relay = Relay(plan, resources)
            with contextlib.ExitStack() as until_started:
                children = []
                for worker in self._workers:
                    stdout, stderr = (
                        self._relay.connect(worker.rank, each, routes.route(plan, worker.planned, each, restarts))
                        for each in (1, 2)
                    )
                    children.append(worker.prepare(stdout, stderr, restarts, until_started))
                self._tree = ProcessTree(children)
        except OSError as error:
            cure = {errno.ENOEXEC: "; does it lack a #! line?", errno.EMFILE: "; raise ulimit -n"}.get(error.errno or 0)
            raise UserError(f"cannot start {plan.command[0]}: {error.strerror}{cure or ''}") from error
        for worker, pid in zip(self._workers, self._tree.pids, strict=True):
            worker.pid = pid

    def run(self) -> list[Incident]:
        with contextlib.closing(self._tree):
            self._relay.start()
            while any(worker.code is None for worker in self._workers):
                self._step()
                if self._stopping:
                    self._ask_orphans()
                else:
                    self._look_for_trouble()
            self._end_leftovers()
        self._drain()
        for worker in self._workers:
            if self._inbox.typed and worker.code == -signal.SIGINT:
                self._incidents.append(signalled(signal.SIGINT))
            elif incident := worker.incident(self._relay.stderr_tail(worker.rank), killed=self._killed):
                self._incidents.append(incident)
        return self._incidents

    def _step(self) -> None:
        """Waits a moment, and takes in exits, reports, signals and the other nodes' news."""
        poller = select.poll()
        poller.register(self._tree, select.POLLIN)
        poller.poll(_TICK_SECONDS * 1000)
        for index, code, when in self._tree.exits():
            self._workers[index].exited(code, when)
        for worker in self._workers:
            worker.read_report()
        for number in self._inbox.take():
            self._on_signal(number)
        if self._cluster:
            self._cluster.exchange(self._relay.active_at())
        if self._inbox.impatient or time.monotonic() >= self._kill_at:
            self._kill()

    def _on_signal(self, number: int) -> None:
        if number in self._inbox.stopping:
            if self._interrupted:
                return
            self._interrupted = True
            self._incidents.append(signalled(number))
            hint = " (Ctrl-C again kills them now)" if number == signal.SIGINT else ""
            self._relay.say(f"{signal_name(number)}: the ranks have {self._plan.shutdown_timeout:g} s to stop{hint}")
            if not self._stopping:
                self._stop(number, self._workers)
        elif number in signals.FORWARDED:
            # Not to the group: by default these signals kill, and a rank's children do not expect them.
            self._send(number, group=False)
        elif number == signal.SIGWINCH:
            self._relay.resize()
        elif number == signal.SIGTSTP:
            self._send(signal.SIGSTOP, group=True)  # The kernel drops SIGTSTP for a group in a session of its own.
            paused_at = time.monotonic()
            signals.suspend()
            self._resumed_at = time.monotonic()
            self._kill_at += self._resumed_at - paused_at
            self._send(signal.SIGCONT, group=True)

    def _look_for_trouble(self) -> None:
        now = time.monotonic()
        elsewhere = self._cluster.trouble() if self._cluster else None
        if self._stop_at == math.inf:
            if elsewhere == "stalled" or self._is_stalled(now):
                summary = f"stalled: no rank printed anything for {self._plan.stall_timeout:g} s (--stall-timeout)"
                self._incidents.append(job_incident("stalled", STALL_EXIT_CODE, summary))
                self._relay.collect_stacks()
                self._stop(signal.SIGABRT, self._workers)
            elif elsewhere == "growing":
                self._incidents.append(job_incident("resized", 1, "another node is joining"))
                self._stop(signal.SIGTERM, self._workers)
            elif elsewhere or self._output_failed() or any(worker.failed for worker in self._workers):
                self._stop_at = now + _SETTLE_SECONDS
        elif now >= self._stop_at:
            # A rank whose script is over is on its way out, and a signal would hide its exit code.
            self._stop(signal.SIGTERM, [worker for worker in self._workers if worker.ended_at is None])

    def _is_stalled(self, now: float) -> bool:
        if self._plan.stall_timeout is None:
            return False
        active_at = max(self._relay.active_at(), self._resumed_at, self._cluster.active_at if self._cluster else 0)
        return now - active_at > self._plan.stall_timeout

    def _output_failed(self) -> bool:
        error = self._relay.error
        if error and not any(incident.kind == "aborted" for incident in self._incidents):
            if error.errno == errno.EPIPE:
                self._incidents.append(signalled(signal.SIGPIPE))
            else:
                self._incidents.append(job_incident("aborted", 1, f"cannot write the ranks' output: {error.strerror}"))
        return error is not None

    def _stop(self, number: int, workers: list[Worker]) -> None:
        self._stopping = True
        self._kill_at = time.monotonic() + self._plan.shutdown_timeout
        if self._cluster:
            self._cluster.raise_alarm("stalled" if number == signal.SIGABRT else "stopping")
        for worker in workers:
            if worker.code is None:
                self._asked.update(worker.stop(number))

    def _kill(self) -> None:
        late = [str(worker.rank) for worker in self._workers if worker.code is None]
        if late and not self._killed:
            self._killed = True
            self._relay.say(f"killing rank{'s' * (len(late) > 1)} {', '.join(late)}, still running")
            self._send(signal.SIGKILL, group=True)

    def _send(self, number: int, *, group: bool) -> None:
        for worker in self._workers:
            worker.send(number, group=group)

    def _ask_orphans(self) -> None:
        """Sends SIGTERM to what the ranks that have exited leave behind: to each process once its parent has gone."""
        groups = {worker.pid for worker in self._workers if worker.code is not None}
        for pid, group in self._tree.roots().items() if groups else ():
            # One in a session of its own may still serve any rank.
            if pid not in self._asked and (group in groups or len(groups) == len(self._workers)):
                self._asked.update(ask(pid, signal.SIGTERM))

    def _end_leftovers(self) -> None:
        """Gives what outlived the ranks a chance to end well, before the tree is closed on it."""
        # After a signal, the leftover may be the real script, saving its work under a shell that has died.
        if not self._interrupted:
            self._kill_at = min(self._kill_at, time.monotonic() + min(_LEFTOVER_SECONDS, self._plan.shutdown_timeout))
        while not self._tree.empty and not self._inbox.impatient and time.monotonic() < self._kill_at:
            self._ask_orphans()
            self._step()

    def _drain(self) -> None:
        """Waits for a slow reader of the output for as long as it takes, unless the launcher is asked to end."""
        while not self._relay.finish(_TICK_SECONDS):
            for number in self._inbox.take():
                self._on_signal(number)
            if self._cluster:
                self._cluster.exchange(self._relay.active_at())
            if self._interrupted:
                self._relay.finish(_LEFTOVER_SECONDS)
                break
        self._output_failed()
