"""Memory that the ranks of one machine share, and the kernel calls that pass rows through it."""

import itertools
import mmap
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu import abi
from treadle.backends.cpu.library import Kernels, Program

# Longer than Python takes between two steps, so that no step waits for a rank to wake.
_SPIN_SECONDS = 0.002


def bytes_for(members: int) -> int:
    """A channel from each to each. Only the pages that are used take memory."""
    return members * members * ops.CHANNEL_BYTES


class Channels:
    """One member's ends. kernels/ops/channels.h says how they work."""

    def __init__(
        self,
        memory: mmap.mmap,
        index: int,
        members: int,
        spins: bool,
        patience: float,
        error_for: Callable[[int, str | None], Exception],
    ) -> None:
        """`error_for` is given the member that was awaited in vain and, unless it was abandoned, the reason."""
        self._patience, self._error_for = patience, error_for
        channels = torch.frombuffer(memory, dtype=torch.uint8).view(members, members, -1)
        self._lost, self._failure = np.zeros(members, np.int32), np.zeros(2, np.int32)
        flags = torch.from_numpy(self._lost), torch.from_numpy(self._failure)
        self._ends = channels, index, _SPIN_SECONDS * spins, patience, *flags
        self._transfers = np.zeros((members, 2, 2), np.int64)
        self._exchange = Program(
            [ops.exchange(*self._ends, torch.from_numpy(self._transfers).flatten(1).view(torch.uint8))]
        )
        self._kernels = Kernels(threads=1)

    def exchange(self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor]) -> None:
        """Sends and fills contiguous tensors, by the index of the other member."""
        self._transfers.fill(0)
        for side, tensors in enumerate((sent, received)):
            for member, tensor in tensors.items():
                if not (tensor.is_cpu and tensor.is_contiguous()):
                    raise TypeError("only contiguous CPU tensors pass through shared memory")
                self._transfers[member, side] = tensor.data_ptr(), tensor.nbytes
        self._kernels.replay(self._exchange)
        self.check()

    def all_reduce(self, count: Tensor, x: Tensor, add: bool, out: Tensor) -> abi.Call:
        capacity = min(len(x), len(out))
        return ops.all_reduce(*self._ends, count, x[:capacity], add, out[:capacity])

    def all_gather(self, count: Tensor, x: Tensor, widths: Sequence[int], out: Tensor) -> abi.Call:
        bounds = torch.tensor([0, *itertools.accumulate(widths)], dtype=torch.int32, device="cpu")
        return ops.all_gather(*self._ends, count, x, bounds, out)

    def abandon(self, member: int) -> None:
        """Ends any wait for it, now or later. Any thread may call this."""
        self._lost[member] = 1

    def check(self) -> None:
        """Must follow the calls, before anything uses their results."""
        if failure := self._failure[0]:
            reasons: dict[int, str] = {
                ops.Failure.TIMED_OUT: f"it has kept a step waiting for {self._patience:g} s",
                ops.Failure.OUT_OF_STEP: "it is at another point of the step",
            }
            raise self._error_for(int(self._failure[1]), reasons.get(failure))
