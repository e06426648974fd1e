"""Which rank this process is, as whatever started it tells. It needs no torch."""

import contextlib
import os
from dataclasses import dataclass

from treadle_common import schedulers
from treadle_common.errors import UserError

_HEARTBEAT = "TREADLE_HEARTBEAT_TIMEOUT"


@dataclass(frozen=True, kw_only=True)
class Membership:
    world_size: int
    rank: int
    local_rank: int
    is_local: bool
    """Whether all the ranks are on this machine."""
    address: str | None
    port: int


def find_membership() -> Membership | None:
    """From the variables of treadle-run and torchrun, else of mpirun or srun. None for a process on its own."""
    node = schedulers.scheduled(os.environ) or schedulers.Node()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        count, rank = _number("WORLD_SIZE", 1), _number("RANK", 0)
        on_host = _number("LOCAL_WORLD_SIZE", count * (os.getenv("MASTER_ADDR") in ("localhost", schedulers.LOOPBACK)))
        node = schedulers.Node(count=count, rank=rank, address=None, on_host=on_host, slot=_number("LOCAL_RANK", rank))
    if node.count == 1:
        return None
    is_local = node.on_host == node.count
    return Membership(
        world_size=node.count,
        rank=node.rank,
        local_rank=node.slot,
        is_local=is_local,
        address=schedulers.LOOPBACK if is_local else os.getenv("MASTER_ADDR") or node.address,
        port=_number("MASTER_PORT", node.port),
    )


def heartbeat_timeout() -> float:
    """For how many seconds a rank may be silent. treadle-run passes its --heartbeat-timeout on."""
    with contextlib.suppress(ValueError):
        if (seconds := float(os.getenv(_HEARTBEAT) or 30)) > 0:
            return seconds
    raise UserError(f"{_HEARTBEAT} should be a number of seconds above 0, not {os.environ[_HEARTBEAT]!r}")


def _number(name: str, default: int) -> int:
    if not (value := os.getenv(name) or str(default)).isdecimal():
        raise UserError(f"{name} should be a whole number, not {value!r}")
    return int(value)
