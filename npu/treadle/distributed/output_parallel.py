"""`o_proj_tp_size`: each rank multiplies its share of the attention's columns, for the rows of its whole group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.backends.operands import Rows, RowsSpec
from treadle.distributed.plan import share
from treadle.distributed.tensor_parallel import TensorParallel


class OutputParallel(TensorParallel):
    """Its ranks have run all the heads, so `row_parallel` hands each only the columns that its slice meets."""

    def _gather(self, x: Rows, width: int, dtype: torch.dtype) -> tuple[Rows, Sequence[Rows]]:
        group = self._group
        assert group is not None
        shares = [share(x.shape[1], group.size, index) for index in range(group.size)]
        own = shares[group.index]
        gathered = self._gathered(columns := own.stop - own.start)
        if not self._spans:  # Under `kvp_size`, they have the same rows.
            return self._backend.apply(lambda rows: [rows[:, own]], [x], [gathered])[0], []

        def deal(rows: Tensor) -> Sequence[Tensor]:
            counts = self._counts(rows)
            parts = group.all_to_all([rows[:, each] for each in shares], (counts[:, 0] * columns).tolist())
            return torch.cat(list(parts)).view(-1, columns), counts

        rows, counts = self._backend.apply(deal, [x], [gathered, RowsSpec(group.size, 1, torch.int32)])
        return rows, [counts]
