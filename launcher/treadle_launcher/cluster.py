"""Agreeing with the other nodes: when to start, when to stop, and what went wrong first.

Each node publishes one small state, and sees everybody's (store_link.py carries them). There is no leader: all nodes
apply the same rules to the same states.
"""

import contextlib
import dataclasses
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from treadle_common.errors import UserError
from treadle_launcher import signals
from treadle_launcher.outcome import Incident, first_cause, job_incident, say, signal_name
from treadle_launcher.plan import LaunchPlan

_FORMAT = 2
_BEAT_SECONDS = 0.25
_WAIT_SECONDS = 0.05
_PARTING_SECONDS = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class State:
    """What a node tells the others.

    Attributes:
      job: the settings that all nodes must share.
      role: its ranks' ROLE_NAME.
      ranks: how many it has.
      round: how often it has gone to an elastic job's rendezvous. The rest starts afresh in each round.
      restarts: how many it has counted.
      attempt: the one that it is ready for or running.
      beat: changes while it lives.
      active_at: changes while its ranks print.
      alarm: why it is stopping its ranks.
      finished: the last attempt that it has finished. This and the next two outlast the attempt, for slower nodes.
      cause: its first incident in that attempt.
      aborted: whether it refuses a restart.
      gone: whether its launcher has left.
      over: whether it has left because the job has ended.
    """

    format: int = _FORMAT
    host: str
    job: dict[str, float | None]
    role: str
    ranks: int
    round: int = 0
    restarts: int = 0
    attempt: int = 0
    beat: int = 0
    active_at: float = 0.0
    alarm: str | None = None
    finished: int = -1
    cause: dict[str, Any] | None = None
    aborted: bool = False
    gone: bool = False
    over: bool = False


class Cluster:
    """This launcher's membership of a job of several nodes.

    Attributes:
      plan: after `join`, with the ranks that this node has among the others.
      active_at: when a rank of another node was last known to print.
    """

    _store_host: int | None = 0  # The node that all news comes through.

    def __init__(self, plan: LaunchPlan, inbox: signals.Signals) -> None:
        self.active_at = 0.0
        self.plan = plan
        self._inbox = inbox
        self._where = f"{plan.main_address}:{plan.main_port}"
        job = {
            "the number of nodes": plan.num_nodes,
            # torchrun's nodes may differ, but Fabric multiplies the devices by the nodes.
            "the number of --devices": len(plan.ranks) if "LT_DEVICES" in plan.ranks[0].variables else None,
            "--max-restarts": plan.max_restarts,
            "--stall-timeout": plan.stall_timeout,
        }
        role = plan.ranks[0].variables["ROLE_NAME"]
        self._own = State(host=socket.gethostname(), job=job, role=role, ranks=len(plan.ranks))
        self._peers: dict[int, State] = {}
        self._heard_at: dict[int, float] = {}
        self._published_at = 0.0
        self._unread = b""
        self._broken: str | None = None
        self._lost: Incident | None = None
        self._connected = self._orderly = False
        static = [plan.main_address, plan.main_port, plan.node_rank, plan.num_nodes, min(plan.heartbeat_timeout, 86400)]
        settings = json.dumps(vars(plan.rendezvous) if plan.rendezvous else static)
        self._link = subprocess.Popen(
            [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "store_link.py"), settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # torch logs a C++ stack for every connection that closes.
            start_new_session=True,
        )
        assert self._link.stdin
        assert self._link.stdout
        self._to_link, self._from_link = self._link.stdin, self._link.stdout
        os.set_blocking(self._from_link.fileno(), False)

    @property
    def restarts(self) -> int:
        """The job's count. A node that comes late takes it from the others."""
        return max(state.restarts for state in (self._own, *self._peers.values()))

    def join(self, restarts: int) -> list[Incident]:
        """Waits until all nodes are ready for an attempt, or for a signal. Returns what prevents the attempt."""
        self._orderly = False
        self._publish(attempt=restarts, restarts=restarts, alarm=None)
        return self._gather(self.plan.join_timeout, announce=not restarts)

    def exchange(self, active_at: float | None = None) -> None:
        """Sends a heartbeat when one is due, and takes in the others' news. Does not wait."""
        now = time.monotonic()
        if now - self._published_at >= _BEAT_SECONDS:
            self._publish(active_at=active_at or self._own.active_at)
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._from_link.fileno(), 1 << 16):
                *lines, self._unread = (self._unread + data).split(b"\n")
                for line in lines:
                    self._take(json.loads(line), now)
            self._broken = self._broken or "the connection ended"

    def raise_alarm(self, reason: str) -> None:
        """Tells the other nodes to stop their ranks."""
        self._publish(alarm=reason)

    def trouble(self) -> str | None:
        """Why another node wants this attempt ended, if one does."""
        alarms = {peer.alarm for peer in self._peers.values() if peer.attempt == self._own.attempt}
        if "stalled" in alarms:
            return "stalled"
        return "stopping" if "stopping" in alarms or self._find_lost() else None

    def compare_notes(self, incidents: list[Incident]) -> list[Incident]:
        """Waits for every node to finish the attempt, and returns this node's incidents with the others' first."""
        attempt = self._own.attempt
        causes = [incident for incident in incidents if incident.kind != "stopped"]
        aborted = any(incident.kind == "aborted" for incident in incidents)
        if not aborted:  # All nodes must hear of a change of size, or some would count a restart.
            causes = [incident for incident in causes if incident.kind == "resized"] or causes
        self._publish(
            finished=attempt,
            alarm=self._own.alarm or ("stopping" if causes else None),
            cause=dataclasses.asdict(self._for_others(first_cause(causes))) if causes else None,
            aborted=aborted,
        )
        stop = self._inbox.stop
        while any(peer.finished < attempt for peer in self._peers.values()):
            # The store's host outstays the signal that ended its ranks, for the others may need it to save their work.
            leave = self._inbox.impatient or self._inbox.stop != stop or (stop and not self._may_host())
            if leave or self._find_lost():
                break
            self._wait()
        else:
            self._orderly = True
        found = [*incidents, *filter(None, [self._lost])]
        for node, peer in self._peers.items():
            if peer.finished == attempt and peer.cause:
                found += self._news(node, peer)
        return found

    def close(self) -> None:
        """Leaves the job. The store's host first lets the others read the last states."""
        self._publish(gone=True, over=self._orderly and not (self._inbox.stop or self._own.aborted))
        if self._may_host():
            deadline = time.monotonic() + (self.plan.heartbeat_timeout if self._orderly else _PARTING_SECONDS)
            with contextlib.suppress(UserError):
                while time.monotonic() < deadline and not (self._broken or self._inbox.impatient):
                    if all(peer.gone for peer in self._peers.values()):
                        break
                    self._wait()
        self._from_link.close()
        with contextlib.suppress(BrokenPipeError):
            self._to_link.close()
        if not self._connected:
            self._link.kill()  # Nobody to take leave of, and it may be deep in importing torch.
        self._link.wait()

    def _gather(self, seconds: float, *, announce: bool) -> list[Incident]:
        deadline = time.monotonic() + seconds
        announced = None
        while not self._inbox.stop:
            ready = {node: peer for node, peer in self._peers.items() if peer.attempt >= self._own.attempt}
            missing = [node for node in self._others() if node not in ready]
            if not missing:
                states = sorted((ready | {self.plan.node_rank: self._own}).items())
                self.plan = self.plan.among([(state.role, state.ranks) for _, state in states])
                return []
            if lost := self._find_lost():
                return [lost]
            names = _name_nodes(missing if self._connected or self._may_host() else [0])
            if time.monotonic() > deadline:
                return [self._loss(f"{names} did not join at {self._where} in {seconds:g} s")]
            if announce and names != announced:
                announced = names
                say(f"node {self.plan.node_rank} is waiting for {names} at {self._where}")
            self._wait()
        return []

    def _loss(self, summary: str) -> Incident:
        """What it means that a node is missing."""
        return job_incident("aborted", 1, summary)

    def _news(self, node: int, peer: State) -> list[Incident]:
        """What went wrong on a node that has finished the attempt."""
        told_to_stop = [self._loss(f"node {node} on {peer.host} was told to stop")] if peer.aborted else []
        return [Incident(**peer.cause or {}), *told_to_stop]

    def _may_host(self) -> bool:
        return self._store_host in (None, self.plan.node_rank)

    def _others(self) -> list[int]:
        return [node for node in range(self.plan.num_nodes) if node != self.plan.node_rank]

    def _publish(self, **changes: Any) -> None:
        self._own = dataclasses.replace(self._own, beat=self._own.beat + 1, **changes)
        self._published_at = time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # `exchange` finds out why.
            self._to_link.write(json.dumps(vars(self._own)).encode() + b"\n")
            self._to_link.flush()

    def _wait(self) -> None:
        poller = select.poll()
        poller.register(self._from_link, select.POLLIN)
        poller.poll(_WAIT_SECONDS * 1000)
        self.exchange()
        if signal.SIGTSTP in self._inbox.take():
            signals.suspend()

    def _take(self, message: dict[str, Any], now: float) -> None:
        if "mistake" in message:
            raise UserError(message["mistake"])
        if "error" in message:
            self._broken = message["error"]
            return
        self._connected = True
        for node in self._others():
            if not (fields := message["states"][node]):
                continue
            if fields.get("format") != _FORMAT:
                raise UserError(f"node {node} runs another version of the launcher; install the same one everywhere")
            peer, before = State(**fields), self._peers.get(node)
            self._peers[node] = peer
            if not before or peer.beat != before.beat:
                self._heard_at[node] = now
            if before and peer.active_at != before.active_at:
                self.active_at = now
            for name, value in self._own.job.items():
                if not before and peer.job[name] != value:
                    raise UserError(f"{name} is {value} here, but {peer.job[name]} on node {node}; they must agree")

    def _find_lost(self) -> Incident | None:
        """A node that has left or fallen silent before finishing the attempt. The first one found is remembered."""
        if self._lost:
            return self._lost
        if self._broken and self._peers and not self._may_host():
            self._lost = self._loss(f"lost node 0 on {self._peers[0].host if 0 in self._peers else self._where}")
        elif self._broken:
            self._lost = job_incident("aborted", 1, f"cannot use torch's store at {self._where}: {self._broken}")
        for node, peer in sorted(self._peers.items()):
            silence = time.monotonic() - self._heard_at[node]
            if self._lost or (peer.finished >= self._own.attempt and node != self._store_host):
                continue
            if peer.gone:
                self._lost = self._loss(f"lost node {node} on {peer.host}: its launcher has ended")
            elif silence > self.plan.heartbeat_timeout:
                self._lost = self._loss(f"lost node {node} on {peer.host}: no heartbeat for {silence:.0f} s")
        return self._lost

    def _for_others(self, cause: Incident) -> Incident:
        """Only this node's user has been told of its signal."""
        if cause.summary:
            return cause
        summary = f"node {self.plan.node_rank} on {cause.host} was stopped by {signal_name(cause.exit_code - 128)}"
        return dataclasses.replace(cause, summary=summary)


def _name_nodes(nodes: list[int]) -> str:
    more = f" and {len(nodes) - 8} more" if len(nodes) > 8 else ""
    return f"node{'s' * (len(nodes) > 1)} {', '.join(map(str, nodes[:8]))}{more}"
