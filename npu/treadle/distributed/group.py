"""The collectives of one group of ranks, on tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, distributed

from treadle_common.errors import TreadleError


@contextlib.contextmanager
def reaching_others() -> Iterator[None]:
    """Whatever started the ranks names the one that ended. The rest need only stop."""
    try:
        yield
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2].partition(". ")[0]
        raise TreadleError(f"lost contact with another rank: {reason}") from error


class Group:
    def __init__(self, members: range, rank: int, handle: distributed.ProcessGroup, pause: Callable[[], None]) -> None:
        """`pause` is called while a collective is under way, and may do other work."""
        self.members, self.size, self.index = members, len(members), members.index(rank)
        self._handle, self._pause = handle, pause

    def all_to_all(self, sent: Sequence[Tensor], sizes: Sequence[int]) -> Sequence[Tensor]:
        """Sends each member its tensor. Returns what each sent here, flat, which must have `sizes` elements."""
        outgoing = torch.cat([tensor.reshape(-1) for tensor in sent])
        incoming = outgoing.new_empty(sum(sizes))
        splits = list(sizes), [tensor.numel() for tensor in sent]
        self._run(distributed.all_to_all_single, incoming, outgoing, *splits)
        return torch.split(incoming, list(sizes))

    def all_reduce(self, partial: Tensor) -> Tensor:
        """The sum of the members' tensors."""
        if partial.is_cpu:
            # gloo's all_reduce adds in an order that depends on the tensor's size, and so on the batch.
            parts = self.all_to_all([partial] * self.size, [partial.numel()] * self.size)
            return add_in_order(parts).view(partial.shape)
        partial = partial.contiguous()
        self._run(distributed.all_reduce, partial)
        return partial

    def _run(self, collective: Callable[..., distributed.Work], *arguments: object) -> None:
        if torch.compiler.is_compiling():  # A graph cannot pause, and takes only a collective that waits.
            collective(*arguments, group=self._handle)
            return
        with reaching_others():
            work = collective(*arguments, group=self._handle, async_op=True)
            self._pause()
            work.wait()


def add_in_order(tensors: Sequence[Tensor]) -> Tensor:
    total = tensors[0].to(torch.float32, copy=True)
    for tensor in tensors[1:]:
        total += tensor
    return total.to(tensors[0].dtype)
