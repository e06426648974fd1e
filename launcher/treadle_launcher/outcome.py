"""What went wrong in a job, which of it came first, and how to say so."""

import dataclasses
import re
import signal
import socket
import sys
import time
from collections.abc import Sequence
from typing import Literal

PROGRAM = "treadle-run"
STALL_EXIT_CODE = 124  # As timeout(1).

Kind = Literal["failed", "stopped", "stalled", "resized", "aborted"]

# What gloo, NCCL, the store and Treadle's runtime say in a rank whose peer has died.
_LOST_PEER = (
    r"Connection (closed|reset) by peer|Read error \[|remote process exited|ncclRemoteError|DistNetworkError"
    r"|gloo.*Broken pipe|lost contact with (another )?rank"
)
# What Fabric says, under its own command line, to a script that calls launch() or overrides run().
_LAUNCHES_ITSELF = r"launched through the CLI, and processes have already|Overriding `Fabric.run\(\)` and launching"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a job ended.

    Attributes:
      exit_code: 0 if every rank succeeded; else the code of the first to fail, or 128 + N for signal N.
      failed_rank: the first rank to fail, or None if the job succeeded or ended for another reason.
      report: what `treadle-run` prints last; empty if there is nothing to add.
      restarts: how often the ranks were started again.
    """

    exit_code: int
    failed_rank: int | None = None
    report: str = ""
    restarts: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Incident:
    """Something that ends an attempt, or the fate of a rank after that.

    Attributes:
      kind: `failed` and `stopped` are a rank's, by itself or at the launcher's hand. `stalled` is the job's.
        `resized` is a node's coming to or leaving an elastic job, which starts again and counts no restart.
        `aborted` is an end from outside (a signal, a lost node, a closed stdout), which no restart follows.
      time: by the wall clock, which is all that nodes have in common.
      host: where it happened.
      exit_code: the job's, if this came first.
      summary: a phrase; empty for what the user has been told already.
      rank: whose it is.
      detail: a traceback or a stack.
    """

    kind: Kind
    time: float
    host: str
    exit_code: int
    summary: str
    rank: int | None = None
    detail: str = ""


def job_incident(kind: Kind, exit_code: int, summary: str) -> Incident:
    """One that happens here and now, and is no rank's."""
    return Incident(kind=kind, time=time.time(), host=socket.gethostname(), exit_code=exit_code, summary=summary)


def first_cause(incidents: Sequence[Incident]) -> Incident:
    """The earliest incident, except that the loss of a peer is a symptom, however early it was noticed."""

    def order(incident: Incident) -> tuple[bool, bool, float]:
        symptom = re.search(_LOST_PEER, "\n".join(incident.detail.splitlines()[-3:]))
        return incident.kind == "stopped", bool(symptom), incident.time

    return min(incidents, key=order)


def conclude(incidents: Sequence[Incident], restarts: int) -> Outcome:
    """The outcome, whose report ends with the first cause."""
    if not incidents:
        return Outcome(exit_code=0, restarts=restarts)
    first = first_cause(incidents)
    ranks = sorted((each for each in incidents if each.rank is not None), key=lambda each: each.rank or 0)
    lines = []
    if first.kind == "stalled":
        for each in ranks:
            lines += [notice(f"rank {each.rank} on {each.host} was here:"), each.detail or "(it gave no Python stack)"]
    elif first.summary:
        fates: dict[tuple[str, str], list[str]] = {}
        for each in ranks:
            if each is not first:
                fates.setdefault((each.host, each.summary), []).append(str(each.rank))
        for (host, summary), names in fates.items():
            lines.append(notice(f"secondary: rank{'s' * (len(names) > 1)} {', '.join(names)} on {host}: {summary}"))
    if first.rank is not None:
        lines += [notice(f"rank {first.rank} on {first.host} failed first: {first.summary}"), first.detail]
        if re.search(_LAUNCHES_ITSELF, first.detail):
            lines.append(notice("the script launches Fabric itself; put --fabric-launch before its name"))
    elif first.summary:
        lines.append(notice(first.summary))
    report = "\n".join(filter(None, lines))
    return Outcome(exit_code=first.exit_code, failed_rank=first.rank, report=report, restarts=restarts)


def notice(message: str) -> str:
    """A line that is the launcher's own."""
    return f"{PROGRAM}: {message}"


def say(message: str) -> None:
    """Prints a notice, while no rank is running."""
    print(notice(message), file=sys.stderr, flush=True)


def signal_name(number: int) -> str:
    """`SIGKILL` for 9."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
