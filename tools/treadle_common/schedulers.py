"""A process's place in a job, and where the first one listens, as Open MPI or SLURM tell it."""

import dataclasses
import re
import socket
import zlib
from collections.abc import Mapping

from treadle_common.errors import UserError

LOOPBACK = "127.0.0.1"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers its batch, extern and interactive steps from here up.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Node:
    """One process's place in a job. Each task that a scheduler starts is a node, even if several share a host.

    Attributes:
      count: how many nodes the job has.
      rank: this one's index.
      address: node 0's host, or None if the scheduler does not tell.
      port: node 0's port, or 0 for any free one.
      on_host: how many of the job's nodes run on this host.
      slot: this one's index among those.
    """

    count: int = 1
    rank: int = 0
    address: str | None = LOOPBACK
    port: int = 29400
    on_host: int = 1
    slot: int = 0


def scheduled(environment: Mapping[str, str]) -> Node | None:
    """None unless `mpirun` or `srun` started this process."""
    return _open_mpi(environment) or _slurm(environment)


def _open_mpi(environment: Mapping[str, str]) -> Node | None:
    if "OMPI_COMM_WORLD_SIZE" not in environment:
        return None
    count = _number(environment, "OMPI_COMM_WORLD_SIZE")
    rank = _number(environment, "OMPI_COMM_WORLD_RANK")
    on_host = _number(environment, "OMPI_COMM_WORLD_LOCAL_SIZE", default=1)
    job = environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid")
    return Node(
        count=count,
        rank=rank,
        address=LOOPBACK if on_host == count else _open_mpi_address(environment, rank),
        port=_job_port(zlib.crc32(job.encode())) if job else Node.port,
        on_host=on_host,
        slot=_number(environment, "OMPI_COMM_WORLD_LOCAL_RANK", default=0),
    )


def _open_mpi_address(environment: Mapping[str, str], rank: int) -> str | None:
    """Open MPI does not name rank 0's host. It does name mpirun's, where rank 0 goes unless told otherwise."""
    version_5 = re.fullmatch(r"(?:prterun|mpirun|mpiexec)-(.+)-\d+@\d+", environment.get("PMIX_NAMESPACE", ""))
    version_4 = re.search(r"tcp://([^,:]+)", environment.get("OMPI_MCA_orte_hnp_uri", ""))
    match = version_5 or version_4
    return match[1] if match and (rank > 0 or _is_this_host(match[1])) else None


def _is_this_host(address: str) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((address, 0))
        except OSError:
            return False
    return True


def _slurm(environment: Mapping[str, str]) -> Node | None:
    # A batch script and an interactive shell see the allocation's variables too, but run only once.
    step = _number(environment, "SLURM_STEP_ID", default=_FIRST_SPECIAL_STEP)
    if step >= _FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in environment:
        return None
    hosts = _number(environment, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES", default=1)
    count = _number(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=hosts)
    names = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    host_list = next(filter(None, map(environment.get, names)), None)
    return Node(
        count=count,
        rank=_number(environment, "SLURM_PROCID", "SLURM_NODEID"),
        address=first_host(host_list) if host_list else None,
        # The steps of one job may run side by side; the stride keeps them clear of the next jobs' ports.
        port=_job_port(_number(environment, "SLURM_JOB_ID", default=0) + 997 * step),
        on_host=_tasks_here(environment) or -(-count // max(hosts, 1)),
        slot=_number(environment, "SLURM_LOCALID", default=0),
    )


def _tasks_here(environment: Mapping[str, str]) -> int | None:
    """SLURM lists each host's tasks, and writes `2(x3),1` for 2, 2, 2 and 1."""
    host = _number(environment, "SLURM_NODEID", default=0)
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "")):
        if (host := host - int(repeats or 1)) < 0:
            return int(tasks)
    return None


def first_host(host_list: str) -> str:
    """The first name in a SLURM host list: `n01` for `n[01-03,07],gpu5`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", host_list).split(",")[0]


def _job_port(job: int) -> int:
    """The same range as Fabric's under SLURM, which sites' firewalls already allow."""
    return 15000 + job % 10000


def _number(environment: Mapping[str, str], *names: str, default: int | None = None) -> int:
    for name in names:
        if value := environment.get(name):
            if not value.isdecimal():
                raise UserError(f"the scheduler's {name} should be a whole number, not {value!r}")
            return int(value)
    if default is None:
        raise UserError(
            f"the scheduler did not set {names[0]}; start this command outside it, or give treadle-run --num-nodes 1"
        )
    return default
