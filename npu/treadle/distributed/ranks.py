"""Joins the ranks that are there, and carries their small messages. Messages are JSON, never pickles."""

import atexit
import contextlib
import datetime
import json
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed

from treadle.config.plan import Plan
from treadle.distributed.group import Group, reaching_others
from treadle.distributed.membership import Membership, find_membership
from treadle.distributed.plan import group_of
from treadle_common.errors import TreadleError, UserError

_COLLECTIVES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
_JOIN_TIME = datetime.timedelta(minutes=15)
# A server's ranks may wait any time for a request. A rank that dies closes its sockets, which ends the wait.
_IDLE_TIME = datetime.timedelta(days=3650)
_FIRST_BYTES = 2048


class SharedError(TreadleError):
    """Marks, as the cause of an error, that every rank is raising it."""


class Ranks:
    def __init__(self, world_size: int) -> None:
        membership = find_membership()
        found = distributed.get_world_size() if distributed.is_initialized() else membership and membership.world_size
        if found != world_size:
            raise UserError(
                f"world_size is {world_size}, and {f'{found} ranks were' if found else 'only this process was'} "
                f"started; start {world_size}, as with `treadle-run --devices {world_size}`, or change world_size"
            )
        if membership and not distributed.is_initialized():
            _join(membership)
        self.size, self.rank = world_size, distributed.get_rank()
        self.local_rank = membership.local_rank if membership else self.rank
        self._messages = distributed.new_group(backend="gloo", timeout=_IDLE_TIME)

    def groups(self, plan: Plan, device: torch.device, pause: Callable[[], None]) -> dict[int, Group]:
        """This rank's group of each size that the plan uses."""
        groups = {}
        for size in sorted(set(vars(plan).values()) - {1}):
            with reaching_others():
                handle, _ = distributed.new_subgroups(size, backend=_COLLECTIVES[device.type])
            groups[size] = Group(group_of(self.rank, size), self.rank, handle, pause)
        return groups

    def announce(self, message: Any = None, source: int = 0) -> Any:
        """Every rank returns the message of `source`. A short one takes one broadcast."""
        text = json.dumps(message, separators=(",", ":"), default=lambda number: number.item()).encode()
        data = bytearray((len(text).to_bytes(8) + text).ljust(_FIRST_BYTES))
        self.broadcast(torch.frombuffer(data, dtype=torch.uint8, count=_FIRST_BYTES), source)
        end = 8 + int.from_bytes(data[:8])
        if end > _FIRST_BYTES:
            data = data[:end].ljust(end)
            self.broadcast(torch.frombuffer(data, dtype=torch.uint8, offset=_FIRST_BYTES), source)
        return json.loads(data[8:end])

    def all_gather(self, message: Any) -> list[Any]:
        """Every rank's message, in order."""
        return [self.announce(message if source == self.rank else None, source) for source in range(self.size)]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the body fails on any rank, it fails on all with the first one's message, and none is left waiting."""
        problem = None
        try:
            yield
        except TreadleError as error:
            problem = describe_error(error)
        for rank, each in enumerate(self.all_gather(problem)):
            if each:
                raise restore_error(each, f"rank {rank}: " if rank else "") from SharedError()

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        with reaching_others():
            distributed.broadcast(tensor, source, self._messages)

    def send_to_first(self, tensor: torch.Tensor) -> None:
        with reaching_others():
            distributed.send(tensor, 0, self._messages)

    def receive(self, tensor: torch.Tensor, source: int) -> None:
        with reaching_others():
            distributed.recv(tensor, source, self._messages)

    def neighbours(self) -> tuple[int, int]:
        """How many ranks, this one included, share its machine, and how many may run on its CPUs."""
        host, cpus = socket.gethostname(), os.sched_getaffinity(0)
        here = [theirs for their_host, theirs in self.all_gather([host, sorted(cpus)]) if their_host == host]
        return len(here), sum(not cpus.isdisjoint(theirs) for theirs in here)


def describe_error(error: TreadleError) -> list[Any]:
    return [isinstance(error, UserError), str(error)]


def restore_error(description: list[Any], prefix: str = "") -> TreadleError:
    is_users, message = description
    return (UserError if is_users else TreadleError)(prefix + message)


def _join(member: Membership) -> None:
    if member.address is None:
        raise UserError("the ranks cannot tell where rank 0 is; set MASTER_ADDR to its host, and MASTER_PORT")
    # torchrun keeps the store itself.
    hosts_store = member.rank == 0 and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    try:
        if member.is_local:
            # Left to themselves, the store and the collectives listen where other machines can reach them.
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
            listener = socket.create_server((member.address, member.port)).detach() if hosts_store else None
        store = distributed.TCPStore(  # type: ignore[attr-defined]
            member.address, member.port, member.world_size, hosts_store, _JOIN_TIME, master_listen_fd=listener
        )
        prefix = f"treadle/{os.getenv('TORCHELASTIC_RESTART_COUNT')}"
        attempt = distributed.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=attempt, rank=member.rank, world_size=member.world_size)
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    except (OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise TreadleError(
            f"rank {member.rank} cannot meet the others at {member.address}:{member.port} ({reason}); "
            "MASTER_ADDR and MASTER_PORT choose another place"
        ) from error
