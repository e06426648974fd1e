"""A job whose nodes come and go. Each attempt is a round of torch's rendezvous, and then a cluster like any other."""

import dataclasses
from typing import Any

from treadle_launcher import signals
from treadle_launcher.cluster import Cluster, State
from treadle_launcher.outcome import Incident, job_incident, say
from treadle_launcher.plan import LaunchPlan


class ElasticCluster(Cluster):
    """This launcher's membership of a job that meets by `plan.rendezvous`."""

    _store_host = None  # The endpoint's machine, which need not be node 0, or a node at all.

    def __init__(self, plan: LaunchPlan, inbox: signals.Signals) -> None:
        assert plan.rendezvous
        self._rendezvous = plan.rendezvous
        self._seated = False
        self._waiting = 0
        super().__init__(plan, inbox)
        self._where = self._rendezvous.endpoint or "localhost"

    def join(self, restarts: int) -> list[Incident]:
        self._peers, self._lost, self._waiting = {}, None, 0
        self._seated = self._connected = self._orderly = False
        own = self._own
        self._own = State(host=own.host, job=own.job, role=own.role, ranks=own.ranks, round=own.round + 1)
        self._publish(restarts=restarts)
        say(f"waiting for the rendezvous {self._rendezvous.run_id!r} at {self._where}")
        while not self._seated:  # torch keeps the time here, and lets a spare node wait as long as the job runs.
            if self._inbox.stop:
                return []
            if lost := self._find_lost():
                return [lost]
            self._wait()
        say(f"this is node {self.plan.node_rank} of {self.plan.num_nodes}")
        return self._gather(self.plan.heartbeat_timeout, announce=False)

    def trouble(self) -> str | None:
        # Once a node has finished, the job is ending or about to meet again anyway.
        has_room = self.plan.num_nodes < self._rendezvous.max_nodes
        growing = self._waiting and has_room and all(peer.finished < 0 for peer in self._peers.values())
        return super().trouble() or ("growing" if growing else None)

    def _take(self, message: dict[str, Any], now: float) -> None:
        if "place" in message:
            self._seated = True
            self.plan = dataclasses.replace(self.plan, **message["place"])
        elif "spare" in message:
            self._lost = job_incident("aborted", 0, "the job has ended without needing this node")
        elif self._seated or "states" not in message:  # Else they are the states of the round before.
            self._waiting = message.get("waiting", 0)
            super()._take(message, now)

    def _loss(self, summary: str) -> Incident:
        """While enough nodes remain it is no failure. Else it takes a restart to wait for another."""
        return job_incident("resized" if self.plan.num_nodes > self._rendezvous.min_nodes else "failed", 1, summary)

    def _news(self, node: int, peer: State) -> list[Incident]:
        return [self._loss(f"node {node} on {peer.host} has left")] if peer.aborted else super()._news(node, peer)
