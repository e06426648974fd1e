"""The collectives of one group of ranks, through torch.distributed."""

import contextlib
import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from treadle.backends.interface import AnyBackend
from treadle.backends.operands import Rows, RowsSpec
from treadle.distributed.watch import Watch

_UNUSED_TAG = 1


class Group:
    """A member is named by its index in `members`."""

    def __init__(
        self,
        members: range,
        rank: int,
        handle: distributed.ProcessGroup | None,
        pause: Callable[[], None],
        watch: Watch,
    ) -> None:
        """`pause` is called once in each exchange of tensors, and may do other work."""
        self.members, self.size, self.index = members, len(members), members.index(rank)
        self._handle, self._pause, self._watch = handle, pause, watch
        watch.listen(self._end_waits)

    # On tensors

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

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Fills a contiguous tensor on every member but `source`."""
        self._run(distributed.broadcast, tensor, self.members[source])

    def send(self, tensor: Tensor, member: int) -> None:
        """Tensors arrive in order. It may wait until the member receives this one, and does not pause."""
        if tensor.numel():
            with self._watch.reaching_others():
                distributed.send(tensor.contiguous(), self.members[member], self._handle)

    def receive(self, tensor: Tensor, member: int) -> None:
        """Fills a contiguous tensor, which has the size of the one that was sent."""
        if tensor.numel():
            with self._watch.reaching_others():
                distributed.recv(tensor, self.members[member], self._handle)

    # On a backend's rows, of which every member must have as many

    def sum_rows(self, backend: AnyBackend, partial: Rows, residual: Rows | None) -> Rows:
        """The sum of the members' rows, plus a residual that may be overwritten."""

        def add(partial: Tensor, residual: Tensor | None = None) -> Sequence[Tensor]:
            total = self.all_reduce(partial)
            return [total if residual is None else total + residual]

        inputs = [partial] if residual is None else [partial, residual]
        return backend.apply(add, inputs, [RowsSpec(partial.shape[0], partial.shape[1])])[0]

    def join_columns(self, backend: AnyBackend, columns: Rows, widths: Sequence[int]) -> Rows:
        """The members' rows side by side. `widths` has each member's."""

        def join(columns: Tensor) -> Sequence[Tensor]:
            return [self.side_by_side([columns] * self.size, widths)]

        return backend.apply(join, [columns], [RowsSpec(columns.shape[0], sum(widths))])[0]

    def side_by_side(self, sent: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
        """Sends each member its rows, and joins the columns that come here."""
        rows = len(sent[self.index])
        parts = self.all_to_all(sent, [rows * width for width in widths])
        return torch.cat([part.view(rows, width) for part, width in zip(parts, widths, strict=True)], dim=1)

    def _run(self, collective: Callable[..., Any], *arguments: object) -> None:
        if torch.compiler.is_compiling():  # A graph cannot pause, and takes only a collective that waits.
            collective(*arguments, group=self._handle)
            return
        with self._watch.reaching_others():
            work = collective(*arguments, group=self._handle, async_op=True)
            self._pause()
            work.wait()

    def _end_waits(self) -> None:
        """gloo notices an end by itself, but not a silence. It closes a group's connections if a receive times out."""
        if self._watch.has_given_up and self._handle:
            for member in set(range(self.size)) - {self.index}:
                with contextlib.suppress(RuntimeError):  # Also what a group that is not gloo's says to a CPU tensor.
                    nothing = torch.empty(1, device="cpu")
                    self._handle.recv([nothing], member, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))


def add_in_order(tensors: Sequence[Tensor]) -> Tensor:
    total = tensors[0].to(torch.float32, copy=True)
    for tensor in tensors[1:]:
        total += tensor
    return total.to(tensors[0].dtype)
