"""Joins the ranks that are there, and carries their small messages. Messages are JSON, never pickles."""

import atexit
import contextlib
import datetime
import json
import math
import os
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import distributed

from treadle.config.plan import Plan
from treadle.distributed import network
from treadle.distributed.group import Group
from treadle.distributed.membership import Membership, find_membership, heartbeat_timeout
from treadle.distributed.watch import Watch
from treadle_common import host
from treadle_common.errors import TreadleError, UserError

_COLLECTIVES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
_JOIN_TIME = datetime.timedelta(minutes=15)
_STEP_SECONDS = 1800  # As gloo's own limit.
# A server's ranks may wait any time for a request. The watch ends the wait if a rank is lost.
_IDLE_TIME = datetime.timedelta(days=3650)
_FIRST_BYTES = 2048


class SharedError(TreadleError):
    """Marks, as the cause of an error, that every rank is raising it."""


class Ranks:
    def __init__(self, world_size: int) -> None:
        membership, timeout = find_membership(), heartbeat_timeout()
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
        self.watch, self._everyone = Watch(), range(world_size)
        weakref.finalize(self, self.watch.close).atexit = False
        with self.watch.reaching_others():
            handle = distributed.new_group(backend="gloo", timeout=_IDLE_TIME)
        self._messages = Group(self._everyone, self.rank, handle, lambda: None, self.watch)
        own = [socket.gethostname(), network.machine(), sorted(os.sched_getaffinity(0))]
        self._hosts, self._machines, self._cpus = zip(*self.all_gather(own), strict=True)
        address = network.own_address(self._share_a_machine(self._everyone))
        self.watch.start(self._hosts, network.connect_to_first(self.rank, self.size, address, self.announce), timeout)

    def groups(self, plan: Plan, device: torch.device, pause: Callable[[], None]) -> dict[int, Group]:
        """This rank's group of each size that the plan uses. From now on, messages take the same way as rows."""
        if device.type == "cpu" and self._share_a_machine(self._everyone):
            self._messages = self._in_shared_memory(self._everyone, lambda: None, math.inf) or self._messages
        groups = {
            size: self.group([self._everyone[first : first + size] for first in self._everyone[::size]], device, pause)
            for size in plan.group_sizes
        }
        return {size: group for size, group in groups.items() if group}

    def group(self, partition: Sequence[range], device: torch.device, pause: Callable[[], None]) -> Group | None:
        """Every rank calls it with the same groups, which do not overlap, and gets its own if it has one."""
        own = next((members for members in partition if self.rank in members), None)
        # All or none: the two kinds pause at different points, and micro-batches must take the same turns everywhere.
        if device.type == "cpu" and all(map(self._share_a_machine, partition)):
            return self._in_shared_memory(own, pause, _STEP_SECONDS)
        with self.watch.reaching_others():
            lists, backend = list(map(list, partition)), _COLLECTIVES[device.type]
            handle, _ = distributed.new_subgroups_by_enumeration(lists, backend=backend)
        return Group(own, self.rank, handle, pause, self.watch) if own else None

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
        self._messages.broadcast(tensor, source)

    def send_to_first(self, tensor: torch.Tensor) -> None:
        self._messages.send(tensor, 0)

    def receive(self, tensor: torch.Tensor, source: int) -> None:
        self._messages.receive(tensor, source)

    def neighbours(self) -> tuple[int, int]:
        """How many ranks, this one included, share its machine, and how many may run on its CPUs."""
        name, own = self._hosts[self.rank], set(self._cpus[self.rank])
        here = [cpus for their_host, cpus in zip(self._hosts, self._cpus, strict=True) if their_host == name]
        return len(here), sum(not own.isdisjoint(cpus) for cpus in here)

    def _share_a_machine(self, members: range) -> bool:
        return len({self._machines[rank] for rank in members}) == 1

    def _in_shared_memory(self, members: range | None, pause: Callable[[], None], patience: float) -> Group | None:
        from treadle.distributed.shared_memory import SharedMemoryGroup, share_memory  # A GPU needs no CPU kernels.

        memory = share_memory(members, self.rank, self.all_gather)
        spins = self.neighbours()[1] <= host.allowed_cpus()  # Or it would keep a core from the rank that it awaits.
        if members is None or memory is None:
            return None
        return SharedMemoryGroup(members, self.rank, memory, pause, self.watch, spins, patience)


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
        if not member.is_local and (interface := _interface_towards_first(member, attempt)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        distributed.init_process_group("gloo", store=attempt, rank=member.rank, world_size=member.world_size)
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    except (OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise TreadleError(
            f"rank {member.rank} cannot meet the others at {member.address}:{member.port} ({reason}); "
            "MASTER_ADDR and MASTER_PORT choose another place"
        ) from error


def _interface_towards_first(member: Membership, store: Any) -> str | None:
    """Left to itself, gloo listens at its host's name, which many systems resolve to loopback.

    For the same reason, the ranks of rank 0's machine may have to learn its address from the others.
    """
    assert member.address
    own, first = network.route_to(member.address)
    store.set(f"first/{member.rank}", first)
    if network.is_loopback(own):
        seen = (store.get(f"first/{rank}").decode() for rank in range(member.world_size))
        own, _ = network.route_to(next((each for each in seen if not network.is_loopback(each)), first))
    return network.interface_with(own)
