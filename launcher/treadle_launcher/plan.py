"""Everything about a launch that is decided before a process starts."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from treadle_launcher.log_layout import Logs
from treadle_launcher.meeting import Rendezvous
from treadle_launcher.options import Prefix


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rank:
    """One process of this node.

    Attributes:
      rank: its index in the whole job.
      device: as torch spells it: `cpu`, `cuda:1`, `npu:0`. Under the dp strategy, a list of them. `any` if
        the script chooses.
      cores: the CPUs that it is pinned to; empty if it is not pinned.
      variables: what it gets on top of the plan's environment, but for those that `LaunchPlan.variables` adds.
    """

    rank: int
    device: str
    cores: tuple[int, ...]
    variables: Mapping[str, str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    """This node's part of a job. Made by `make_plan`, changed by `dataclasses.replace` and run by `launch`.

    Attributes:
      interpreter: the ranks' Python, or None if `arguments` starts with a program.
      arguments: what follows the interpreter: a script or `-m module`, then its arguments.
      environment: the variables that all ranks inherit.
      ranks: this node's processes.
      main_port: 0 if `launch` is to find a free one.
      rank_filter: the ranks whose output is shown, or None for all.
      rendezvous: set if the nodes learn their ranks only as they meet. The plan is then that of node 0 of the most.
      torchrun_logs: set under torchrun's conventions, in place of `log_dir`.
      stop_signals: more signals that end the job.
      notes: what the user is told at the start.

    The other fields mean what they do in `Options`.
    """

    interpreter: str | None
    arguments: tuple[str, ...]
    environment: Mapping[str, str] = dataclasses.field(repr=False)
    ranks: tuple[Rank, ...]
    num_nodes: int
    node_rank: int
    main_address: str
    main_port: int
    prefix: Prefix
    rank_filter: frozenset[int] | None
    log_dir: Path | None
    max_restarts: int
    stall_timeout: float | None
    shutdown_timeout: float
    join_timeout: float
    heartbeat_timeout: float
    rendezvous: Rendezvous | None = None
    torchrun_logs: Logs | None = None
    stop_signals: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        """The number of ranks on all nodes."""
        return int(self.ranks[0].variables["WORLD_SIZE"])

    @property
    def command(self) -> list[str]:
        """Each rank's command line."""
        return [self.interpreter, "-u", *self.arguments] if self.interpreter else list(self.arguments)

    def local_rank(self, rank: Rank) -> int:
        """The rank's index on this node."""
        return rank.rank - self.ranks[0].rank

    def among(self, nodes: Sequence[tuple[str, int]]) -> "LaunchPlan":
        """The plan with its ranks numbered, given each node's role and count of ranks."""
        role = nodes[self.node_rank][0]
        counts = [count for _, count in nodes]
        in_role = [count if other == role else 0 for other, count in nodes]
        shared = {"GROUP_RANK": self.node_rank, "GROUP_WORLD_SIZE": len(nodes), "LOCAL_WORLD_SIZE": len(self.ranks)}
        shared |= {"WORLD_SIZE": sum(counts), "ROLE_WORLD_SIZE": sum(in_role)}
        if "LT_DEVICES" in self.ranks[0].variables:
            shared["LT_NUM_NODES"] = len(nodes)
        first, first_in_role = sum(counts[: self.node_rank]), sum(in_role[: self.node_rank])
        ranks = []
        for local, rank in enumerate(self.ranks):
            numbers = shared | {"RANK": first + local, "ROLE_RANK": first_in_role + local}
            variables = {**rank.variables, **{name: str(number) for name, number in numbers.items()}}
            ranks.append(dataclasses.replace(rank, rank=first + local, variables=MappingProxyType(variables)))
        return dataclasses.replace(self, ranks=tuple(ranks), num_nodes=len(nodes))

    def variables(self, rank: Rank, restarts: int = 0) -> dict[str, str]:
        """All that a rank gets on top of `environment`."""
        variables = {
            **rank.variables,
            "MASTER_ADDR": self.main_address,
            "MASTER_PORT": str(self.main_port),
            "TORCHELASTIC_MAX_RESTARTS": str(self.max_restarts),
            "TORCHELASTIC_RESTART_COUNT": str(restarts),
        }
        if self.torchrun_logs:
            folder = self.torchrun_logs.rank_folder(self.local_rank(rank), restarts)
            variables["TORCHELASTIC_ERROR_FILE"] = str(folder / "error.json")
        elif self.log_dir:
            variables["TORCHELASTIC_ERROR_FILE"] = str(self.log_dir / f"rank{rank.rank}.error.json")
        return variables

    def describe(self) -> str:
        """The plan as `--dry-run` prints it."""
        each = [self.variables(rank) for rank in self.ranks]
        shared = {name: value for name, value in each[0].items() if all(own[name] == value for own in each)}
        lines = [
            f"command: {shlex.join(self.command)}",
            f"node {self.node_rank} of {self.num_nodes}, with {len(self.ranks)} of {self.world_size} ranks",
        ]
        if self.rendezvous:
            lines.append("the rendezvous will decide the number of nodes, the ranks, MASTER_ADDR and MASTER_PORT")
        lines += self.notes
        for rank, own in zip(self.ranks, each, strict=True):
            lines.append(f"rank {rank.rank}: device {rank.device}, cores {','.join(map(str, rank.cores)) or 'any'}")
            lines += [f"  {name}={value}" for name, value in sorted(own.items()) if name not in shared]
        if not self.main_port:
            shared["MASTER_PORT"] = "(a free port, found at launch)"
        lines.append("every rank:")
        lines += [f"  {name}={value}" for name, value in sorted(shared.items())]
        return "\n".join(lines)
