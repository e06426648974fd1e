"""From options to a launch plan."""

import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from treadle_common.errors import UserError
from treadle_common.schedulers import Node
from treadle_launcher import hardware, nodes, program
from treadle_launcher.options import Options
from treadle_launcher.plan import LaunchPlan, Rank

# Left over from an outer launch, these would silently override the script's own settings.
_STALE = ("LT_ACCELERATOR", "LT_STRATEGY", "LT_PRECISION", "LT_CLI_USED", "NODE_RANK", "TORCHELASTIC_ERROR_FILE")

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
    inherited = {
        name: value
        for name, value in (os.environ if environment is None else environment).items()
        if name not in _STALE
    }
    interpreter, arguments = program.resolve(command, options, inherited)
    node = nodes.locate(options, inherited)
    if node.address is None:
        raise UserError("the scheduler does not say where node 0 runs; pass its host as --main-address")
    devices = hardware.choose_devices(options.accelerator, options.devices, node, inherited)
    names = (",".join(dict.fromkeys(devices.names)),) if options.strategy == "dp" else devices.names
    world_size = node.count * len(names)
    shared = _fabric_variables(options, devices, node) | _job_variables(node, len(names))
    ranks = []
    for local_rank, (cores, threads) in enumerate(hardware.share_cpus(len(names), node, options.bind_cores)):
        rank = node.rank * len(names) + local_rank
        variables = shared | {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local_rank)}
        for name, value in (_DEFAULTS | {"OMP_NUM_THREADS": str(threads)}).items():
            variables[name] = inherited.get(name) or value
        ranks.append(Rank(rank=rank, device=names[local_rank], cores=cores, variables=MappingProxyType(variables)))
    return LaunchPlan(
        interpreter=interpreter,
        arguments=arguments,
        environment=MappingProxyType(inherited),
        ranks=tuple(ranks),
        num_nodes=node.count,
        node_rank=node.rank,
        main_address=node.address,
        main_port=node.port,
        prefix=options.prefix or ("all" if world_size > 1 else "none"),
        rank_filter=_rank_filter(options.rank_filter, world_size),
        log_dir=options.log_dir and options.log_dir.absolute(),
        max_restarts=options.max_restarts,
        stall_timeout=options.stall_timeout,
        shutdown_timeout=options.shutdown_timeout,
        join_timeout=options.join_timeout,
        heartbeat_timeout=options.heartbeat_timeout,
    )


def _fabric_variables(options: Options, devices: hardware.Devices, node: Node) -> dict[str, str]:
    # Fabric compares these with the script's arguments as text, so the user's spelling is kept.
    variables = {
        "LT_ACCELERATOR": options.accelerator,
        "LT_STRATEGY": options.strategy,
        "LT_PRECISION": options.precision,
        "LT_DEVICES": devices.for_fabric,
        "LT_NUM_NODES": str(node.count),
        "LT_CLI_USED": None if options.fabric_launch else "1",
    }
    if options.strategy == "dp" and devices.names[0] == "cpu":
        # On the CPU Fabric turns dp into ddp, and would give the one process only its share of the data.
        variables["LT_DEVICES"] = "1"
    return {name: value for name, value in variables.items() if value}


def _job_variables(node: Node, local_ranks: int) -> dict[str, str]:
    return {
        "WORLD_SIZE": str(node.count * local_ranks),
        "LOCAL_WORLD_SIZE": str(local_ranks),
        "GROUP_RANK": str(node.rank),
        "GROUP_WORLD_SIZE": str(node.count),
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": str(node.count * local_ranks),
        # Its presence is what makes Fabric believe RANK and WORLD_SIZE.
        "TORCHELASTIC_RUN_ID": "none",
        # On one node the launcher hosts no store, and rank 0 must.
        "TORCHELASTIC_USE_AGENT_STORE": str(node.count > 1),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    }


def _rank_filter(text: str | None, world_size: int) -> frozenset[int] | None:
    if text is None:
        return None
    ranks = hardware.parse_indices(text)
    if ranks is None or max(ranks) >= world_size:
        raise UserError(f"--rank-filter must list ranks from 0 to {world_size - 1}, with commas, not {text!r}")
    return frozenset(ranks)
