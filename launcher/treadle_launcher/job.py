"""Running a plan: the port, the other nodes, and one attempt after another."""

import contextlib
import dataclasses
import fcntl
import os
import shutil
import sys

from treadle_common.errors import UserError
from treadle_launcher import ports
from treadle_launcher.log_layout import Logs
from treadle_launcher.outcome import Outcome, conclude, say
from treadle_launcher.plan import LaunchPlan
from treadle_launcher.signals import Signals
from treadle_launcher.supervisor import signalled, supervise


def launch(plan: LaunchPlan) -> Outcome:
    """Runs the job, and returns when no process of it is left on this node.

    The ranks' output goes to this process's descriptors 1 and 2. Called in the main thread, this handles signals until
    it returns, so Ctrl-C gives an outcome with exit code 130 and no KeyboardInterrupt.

    Raises:
      UserError: if the job cannot start: the port is busy, the log folder cannot be written, the nodes disagree.
    """
    fill_standard_descriptors()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    with contextlib.ExitStack() as resources:
        inbox = resources.enter_context(Signals(plan.stop_signals))
        for note in plan.notes:
            say(note)
        if plan.node_rank == 0 and not plan.rendezvous:
            plan = dataclasses.replace(plan, main_port=resources.enter_context(ports.reserved(plan.main_port)))
        if plan.torchrun_logs:
            _make_log_folder(plan.torchrun_logs, resources)
        cluster = None
        if plan.num_nodes > 1:
            # One node should not pay for their imports.
            from treadle_launcher.cluster import Cluster
            from treadle_launcher.elastic import ElasticCluster

            kind = ElasticCluster if plan.rendezvous else Cluster
            cluster = resources.enter_context(contextlib.closing(kind(plan, inbox)))
        restarts = 0
        while True:
            incidents = []
            if cluster:
                incidents = cluster.join(restarts)
                plan, restarts = cluster.plan, cluster.restarts
            inbox.take()
            if not incidents and not inbox.stop:
                incidents = supervise(plan, restarts, inbox, cluster)
                if cluster:
                    incidents = cluster.compare_notes(incidents)
            if inbox.stop:
                incidents.append(signalled(inbox.stop))
            resized = [incident for incident in incidents if incident.kind == "resized"]
            outcome = conclude([incident for incident in incidents if incident not in resized], restarts)
            if not incidents or inbox.typed or any(incident.kind == "aborted" for incident in incidents):
                return outcome
            if resized:  # Whatever else went wrong may have been its effect, and otherwise will happen again.
                say(f"{resized[0].summary}; the ranks start again")
            elif restarts == plan.max_restarts:
                return outcome
            else:
                restarts += 1
                print(outcome.report, file=sys.stderr)
                say(f"restart {restarts} of {plan.max_restarts}")


def _make_log_folder(logs: Logs, resources: contextlib.ExitStack) -> None:
    try:
        logs.folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--log-dir: cannot write {logs.folder}: {error.strerror}") from error
    if logs.temporary:
        resources.callback(shutil.rmtree, logs.folder, ignore_errors=True)
    elif any(logs.redirects + logs.tee):
        say(f"the logs are in {logs.folder}")


def fill_standard_descriptors() -> None:
    """Under `<&-` the next pipe would become descriptor 0, and then rank 0's stdin."""
    for descriptor in range(3):
        try:
            fcntl.fcntl(descriptor, fcntl.F_GETFD)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
