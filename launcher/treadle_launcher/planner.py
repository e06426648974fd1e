"""From options to a launch plan."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from treadle_common.errors import UserError
from treadle_common.schedulers import Node
from treadle_launcher import hardware, log_layout, nodes, program, signals
from treadle_launcher.meeting import arrange, parse_seconds
from treadle_launcher.options import Options
from treadle_launcher.plan import LaunchPlan, Rank

# Left over from an outer launch, these would silently override the script's own settings.
_STALE = ("LT_ACCELERATOR", "LT_STRATEGY", "LT_PRECISION", "LT_CLI_USED", "NODE_RANK", "TORCHELASTIC_ERROR_FILE")
_GRACE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"

# Set unless the user has set them.
_DEFAULTS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "PYTHONFAULTHANDLER": "1",  # A stack after a crash in native code, and on the SIGABRT that ends a stall.
}


def make_plan(
    command: Sequence[str], options: Options | None = None, *, environment: Mapping[str, str] | None = None
) -> LaunchPlan:
    """Checks a job and plans this node's part of it. No rank starts and nothing is written.

    Args:
      command: the script (or module, or program) and its arguments.
      options: as on the command line.
      environment: what the ranks inherit, and where a scheduler's variables are read. By default, this process's.

    Raises:
      UserError: a ValueError whose message names the mistake.
    """
    options = options or Options()
    stale = ("LT_CLI_USED",) if options.is_torchrun else _STALE
    inherited = {
        name: value for name, value in (os.environ if environment is None else environment).items() if name not in stale
    }
    interpreter, arguments = program.resolve(command, options, inherited)
    meeting = arrange(options) if options.is_torchrun else None
    node = meeting.node if meeting else nodes.locate(options, inherited)
    if node.address is None:
        raise UserError("the scheduler does not say where node 0 runs; pass its host as --main-address")
    ranks = _ranks(options, node, meeting.run_id if meeting else "none", inherited)
    world_size = node.count * len(ranks)
    grace = options.shutdown_timeout
    if grace is None:
        grace = parse_seconds(_GRACE, inherited.get(_GRACE) or "30") if meeting else 10.0
    plan = LaunchPlan(
        interpreter=interpreter,
        arguments=arguments,
        environment=MappingProxyType(inherited),
        ranks=ranks,
        num_nodes=node.count,
        node_rank=node.rank,
        main_address=node.address,
        main_port=node.port,
        prefix=options.prefix or ("all" if world_size > 1 and not meeting else "none"),
        rank_filter=_rank_filter(options.rank_filter, world_size),
        log_dir=options.log_dir and options.log_dir.absolute(),
        max_restarts=options.max_restarts,
        stall_timeout=options.stall_timeout,
        shutdown_timeout=grace,
        join_timeout=options.join_timeout,
        heartbeat_timeout=options.heartbeat_timeout,
    )
    if meeting:
        plan = dataclasses.replace(
            plan,
            log_dir=None,
            join_timeout=meeting.join_timeout,
            rendezvous=meeting.rendezvous,
            torchrun_logs=log_layout.lay_out(options, len(ranks), meeting.run_id, inherited),
            stop_signals=signals.named(options.signals_to_handle),
            notes=meeting.notes,
        )
    return plan.among([(ranks[0].variables["ROLE_NAME"], len(ranks))] * node.count)


def _ranks(options: Options, node: Node, run_id: str, inherited: Mapping[str, str]) -> tuple[Rank, ...]:
    """This node's, before they have their numbers in the job."""
    if options.is_torchrun and options.devices == "1":
        devices = hardware.count_processes("1" if options.nproc_per_node is None else options.nproc_per_node, inherited)
    else:
        devices = hardware.choose_devices(options.accelerator, options.devices, node, inherited)
    names = (",".join(dict.fromkeys(devices.names)),) if options.strategy == "dp" else devices.names
    shared = _fabric_variables(options, devices) | {
        "ROLE_NAME": options.role or "default",
        # Its presence is what makes Fabric believe RANK and WORLD_SIZE.
        "TORCHELASTIC_RUN_ID": run_id,
        # On one node the launcher hosts no store, and rank 0 must.
        "TORCHELASTIC_USE_AGENT_STORE": str(node.count > 1),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": options.signals_to_handle or "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    }
    if options.heartbeat_timeout != Options.heartbeat_timeout:  # The runtime's ranks also watch each other.
        shared["TREADLE_HEARTBEAT_TIMEOUT"] = str(options.heartbeat_timeout)
    ranks = []
    for local, (cores, threads) in enumerate(hardware.share_cpus(len(names), node, options.bind_cores)):
        defaults = _DEFAULTS | {"OMP_NUM_THREADS": str(threads)}
        if options.is_torchrun and not options.bind_cores:
            defaults = _DEFAULTS | ({"OMP_NUM_THREADS": "1"} if len(names) > 1 else {})
        variables = shared | {name: inherited.get(name) or value for name, value in defaults.items()}
        variables["LOCAL_RANK"] = str(local)
        if options.virtual_local_rank:
            variables |= {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": _own_gpu(local, inherited)}
        ranks.append(Rank(rank=local, device=names[local], cores=cores, variables=variables))
    return tuple(ranks)


def _fabric_variables(options: Options, devices: hardware.Devices) -> dict[str, str]:
    # Fabric compares these with the script's arguments as text, so the user's spelling is kept.
    variables = {
        "LT_ACCELERATOR": options.accelerator,
        "LT_STRATEGY": options.strategy,
        "LT_PRECISION": options.precision,
        "LT_DEVICES": devices.for_fabric,
        "LT_CLI_USED": None if options.fabric_launch or options.is_torchrun else "1",
    }
    if options.strategy == "dp" and devices.names[0] == "cpu":
        # On the CPU Fabric turns dp into ddp, and would give the one process only its share of the data.
        variables["LT_DEVICES"] = "1"
    return {name: value for name, value in variables.items() if value}


def _own_gpu(local_rank: int, environment: Mapping[str, str]) -> str:
    if (mask := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return str(local_rank)
    if local_rank > mask.count(","):
        raise UserError(f"--virtual-local-rank needs a GPU for each rank, but CUDA_VISIBLE_DEVICES is {mask!r}")
    return mask.split(",")[local_rank].strip()


def _rank_filter(text: str | None, world_size: int) -> frozenset[int] | None:
    if text is None:
        return None
    ranks = hardware.parse_indices(text)
    if ranks is None or max(ranks) >= world_size:
        raise UserError(f"--rank-filter must list ranks from 0 to {world_size - 1}, with commas, not {text!r}")
    return frozenset(ranks)
