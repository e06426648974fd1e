"""What the ranks that share a module do round it. On one rank, each method comes down to its plain operator.

Between modules, every rank of a replica holds all of that replica's rows. A group may reach into several replicas,
and then works on the rows of them all.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.backends.interface import AnyBackend, Branch
from treadle.backends.operands import Batch, Rows, RowsSpec, Table
from treadle.config.plan import Plan
from treadle.distributed.group import Group, add_in_order
from treadle.distributed.plan import share


class TensorParallel:
    """The ranks that each hold a slice of one module."""

    def __init__(self, group: Group | None, plan: Plan, backend: AnyBackend, width: int, dtype: torch.dtype) -> None:
        self._backend, self._width, self._dtype = backend, width, dtype
        self._group = group
        self._replicas = [member // plan.replica_size for member in group.members] if group else [0]
        self._spans = len(set(self._replicas)) > 1

    def row_parallel(self, module: Branch[Rows], x: Rows, residual: Rows | None) -> Rows:
        """Runs a module whose slices each give a part of the sum."""
        if not self._group:
            return module(x, residual)
        x, counts = self._gather(x, self._width, torch.float32)
        return self._sum(module(x, None), counts, residual)

    def embed(self, batch: Batch, table: Table, own: slice | None, scale: float) -> Rows:
        """`table` has the rows `own` of the vocabulary."""
        if own is None:
            return self._backend.embed(batch, table, scale)
        assert isinstance(table, Tensor)

        def look_up(ids: Tensor) -> Sequence[Tensor]:
            rows = ids.long() - own.start
            found = table[rows[:, 0].clamp(0, len(table) - 1)].to(self._dtype) * scale
            return [torch.where((rows >= 0) & (rows < len(table)), found, 0)]

        ids, counts = self._gather(self._backend.token_ids(batch), 1, torch.int32)
        (partial,) = self._backend.apply(look_up, [ids], [self._gathered(self._width)])
        return self._sum(partial, counts, None)

    def column_parallel(self, module: Callable[[Rows], Rows], x: Rows, outputs: int) -> Rows:
        """Runs a module whose slices each give their share of `outputs` columns."""
        if not (group := self._group):
            return module(x)
        shares = (share(outputs, group.size, index) for index in range(group.size))
        widths = [each.stop - each.start for each in shares]
        if not self._spans:
            return group.join_columns(self._backend, module(x), widths)

        def join(columns: Tensor, counts: Tensor) -> Sequence[Tensor]:
            return [group.side_by_side(self._by_member(columns, counts), widths)]

        x, counts = self._gather(x, self._width, torch.float32)
        return self._backend.apply(join, [module(x), *counts], [RowsSpec(self._backend.limits.tokens, outputs)])[0]

    def _gather(self, x: Rows, width: int, dtype: torch.dtype) -> tuple[Rows, Sequence[Rows]]:
        """Every replica's rows in turn and, if there are several, how many each member has."""
        if not (group := self._group) or not self._spans:
            return x, []
        speaks = [index == self._replicas.index(replica) for index, replica in enumerate(self._replicas)]

        def gather(rows: Tensor) -> Sequence[Tensor]:
            counts = self._counts(rows)
            sizes = [each * width * speak for (each,), speak in zip(counts.tolist(), speaks, strict=True)]
            parts = group.all_to_all([rows if speaks[group.index] else rows[:0]] * group.size, sizes)
            return torch.cat(list(parts)).view(-1, width), counts

        rows, counts = self._backend.apply(
            gather, [x], [self._gathered(width, dtype), RowsSpec(group.size, 1, torch.int32)]
        )
        return rows, [counts]

    def _counts(self, rows: Tensor) -> Tensor:
        """How many rows each member has, as `[members, 1]`."""
        group, count = self._group, torch.tensor([len(rows)], dtype=torch.int32, device=rows.device)
        assert group is not None
        return torch.stack(list(group.all_to_all([count] * group.size, [1] * group.size)))

    def _sum(self, partial: Rows, counts: Sequence[Rows], residual: Rows | None) -> Rows:
        group = self._group
        assert group is not None
        if not self._spans:
            return group.sum_rows(self._backend, partial, residual)

        def add(partial: Tensor, counts: Tensor, residual: Tensor | None = None) -> Sequence[Tensor]:
            sent = self._by_member(partial, counts)
            own = sent[group.index]
            total = add_in_order(group.all_to_all(sent, [own.numel()] * group.size)).view(own.shape)
            return [total if residual is None else total + residual]

        inputs = [partial, *counts, *([] if residual is None else [residual])]
        return self._backend.apply(add, inputs, [RowsSpec(self._backend.limits.tokens, self._width)])[0]

    def _by_member(self, rows: Tensor, counts: Tensor) -> list[Tensor]:
        """Of gathered rows, those of each member's replica."""
        count_of = dict(zip(self._replicas, counts[:, 0].tolist(), strict=True))
        rows_of = dict(zip(count_of, rows.split(list(count_of.values())), strict=True))
        return [rows_of[replica] for replica in self._replicas]

    def _gathered(self, width: int, dtype: torch.dtype = torch.float32) -> RowsSpec:
        return RowsSpec(len(set(self._replicas)) * self._backend.limits.tokens, width, dtype)
