"""A group of CPU ranks on one machine, whose collectives go through shared memory."""

import array
import mmap
import os
import socket
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.backends.cpu import channels
from treadle.backends.cpu.recorder import Buffer, Recorder
from treadle.backends.interface import AnyBackend
from treadle.backends.operands import Rows
from treadle.distributed.group import Group
from treadle.distributed.watch import Watch
from treadle_common.errors import TreadleError

_HAND_OVER_SECONDS = 60


class SharedMemoryGroup(Group):
    """With the `cpu` backend, its exchanges of rows are kernels, which the step's native call replays."""

    def __init__(
        self,
        members: range,
        rank: int,
        memory: mmap.mmap,
        pause: Callable[[], None],
        watch: Watch,
        spins: bool,
        patience: float,
    ) -> None:
        def error_for(member: int, reason: str | None) -> TreadleError:
            return watch.error_for(members[member], reason) if reason else watch.error()

        self._channels = channels.Channels(memory, members.index(rank), len(members), spins, patience, error_for)
        super().__init__(members, rank, None, pause, watch)
        self._peers = [member for member in range(self.size) if member != self.index]

    def all_to_all(self, sent: Sequence[Tensor], sizes: Sequence[int]) -> Sequence[Tensor]:
        parts = torch.split(sent[self.index].new_empty(sum(sizes)), list(sizes))
        parts[self.index].copy_(sent[self.index].reshape(-1))
        outgoing = {peer: sent[peer].contiguous() for peer in self._peers}
        self._channels.exchange(outgoing, {peer: parts[peer] for peer in self._peers})
        self._pause()
        return parts

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if source == self.index:
            self._channels.exchange(dict.fromkeys(self._peers, tensor), {})
        else:
            self.receive(tensor, source)
        self._pause()

    def send(self, tensor: Tensor, member: int) -> None:
        self._channels.exchange({member: tensor.contiguous()}, {})

    def receive(self, tensor: Tensor, member: int) -> None:
        self._channels.exchange({}, {member: tensor})

    def sum_rows(self, backend: AnyBackend, partial: Rows, residual: Rows | None) -> Rows:
        if isinstance(backend, Recorder) and isinstance(partial, Buffer) and isinstance(residual, Buffer | None):
            return backend.all_reduce(partial, self._channels, residual)
        return super().sum_rows(backend, partial, residual)

    def join_columns(self, backend: AnyBackend, columns: Rows, widths: Sequence[int]) -> Rows:
        if isinstance(backend, Recorder) and isinstance(columns, Buffer):
            return backend.all_gather(columns, self._channels, widths)
        return super().join_columns(backend, columns, widths)

    def _end_waits(self) -> None:
        for member, rank in enumerate(self.members):
            if self._watch.is_lost(rank):
                self._channels.abandon(member)


def share_memory(members: range | None, rank: int, all_gather: Callable[[str], list[str]]) -> mmap.mmap | None:
    """Every rank of the job calls it, with its own group or None.

    The first member makes a memfd and hands it to the others. So the memory is in no file system, is not bound by the
    size of /dev/shm, and goes with the last process that maps it.
    """
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
            inbox.bind("")  # The kernel chooses an abstract address.
            inbox.settimeout(_HAND_OVER_SECONDS)
            addresses = all_gather(inbox.getsockname().decode())
            if members is None:
                return None
            size, is_first = channels.bytes_for(len(members)), rank == members[0]
            descriptor = os.memfd_create("treadle") if is_first else _take(inbox, addresses[members[0]].encode())
            with open(descriptor, "r+b", buffering=0) as file:
                file.truncate(size)
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor])
                for member in members[1:] if is_first else ():
                    inbox.sendmsg([b"\0"], [rights], 0, addresses[member])
                return mmap.mmap(descriptor, size)
    except OSError as error:
        raise TreadleError(f"rank {rank} cannot share memory with the ranks of its machine: {error}") from error


def _take(inbox: socket.socket, sender: bytes) -> int:
    """Any process may write to an abstract address."""
    while True:
        _, descriptors, _, address = socket.recv_fds(inbox, 1, 1)
        if address == sender:
            return descriptors[0]
        for descriptor in descriptors:
            os.close(descriptor)
