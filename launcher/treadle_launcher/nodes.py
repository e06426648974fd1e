"""Which node this is, and where node 0 listens: from the flags, else from Open MPI or SLURM."""

import dataclasses
from collections.abc import Mapping

from treadle_common.errors import UserError
from treadle_common.schedulers import LOOPBACK, Node, scheduled
from treadle_launcher.options import Options


def locate(options: Options, environment: Mapping[str, str]) -> Node:
    """Each flag that was given wins over the scheduler, and `--num-nodes 1` sets the scheduler aside."""
    found = Node() if options.num_nodes == 1 else scheduled(environment) or Node()
    count = options.num_nodes or found.count
    rank = found.rank if options.node_rank is None else options.node_rank
    if rank >= count:
        raise UserError(f"--node-rank {rank} is out of range for --num-nodes {count}; nodes are numbered from 0")
    if count == 1:
        return Node(address=options.main_address or LOOPBACK, port=options.main_port or 0)
    if options.main_port == 0:
        raise UserError("--main-port 0 works on one node only: the other nodes could not know the port; name one")
    address, port = options.main_address or found.address, options.main_port or found.port
    return dataclasses.replace(found, count=count, rank=rank, address=address, port=port)
