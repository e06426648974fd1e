"""A step's integers on the device, at addresses that never change."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.step import Limits, Step, pages_for

_FIELDS = 5


@dataclass(frozen=True)
class Batch:
    """`Step` explains the fields that it shares. All tensors are int32."""

    token_ids: Tensor
    positions: Tensor
    table_starts: Tensor
    page_tables: Tensor
    output_rows: Tensor | None
    """None is every row."""
    run_bounds: Tensor
    """`[runs + 1]`. A run is consecutive tokens of one sequence, which attend together."""
    longest_run: int


class Stage:
    """One buffer, which one copy fills, and which every batch views."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        stride = (limits.tokens + 4) // 4 * 4  # Keeps each field 16-byte aligned.
        self._head = _FIELDS * stride
        self._spare_page = limits.pages
        self._host = np.zeros(self._head + limits.sequences * pages_for(limits.context) + 1, np.int32)
        self._host_fields = self._host[: self._head].reshape(_FIELDS, stride)
        self._buffer = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        self._fields = self._buffer[: self._head].view(_FIELDS, stride).unbind()

    def load(self, step: Step, rows: int) -> None:
        """Pads the step to `rows` tokens, each a run of its own. The padding is cached in the spare page."""
        self._load(step, rows, np.arange(rows + 1))

    def padded(self, rows: int) -> Batch:
        """What `load` gives, now or later. Nothing in it depends on the step, so a graph may hold it."""
        return self._batch(rows, None, rows, longest_run=1)

    def packed(self, step: Step) -> Batch:
        """Loads the step as it is."""
        bounds = np.flatnonzero(np.diff(step.table_starts, prepend=-1, append=-1))
        self._load(step, len(step.token_ids), bounds)
        return self._batch(len(step.token_ids), self.output_rows(step), len(bounds) - 1, int(np.diff(bounds).max()))

    def output_rows(self, step: Step) -> Tensor:
        """Of the step that was loaded last."""
        return self._fields[3][: len(step.output_rows)]

    def _load(self, step: Step, rows: int, run_bounds: np.ndarray) -> None:
        token_ids, positions, table_starts, output_rows, bounds = self._host_fields
        tokens, spare_table = len(step.token_ids), len(step.page_tables)
        token_ids[:tokens], token_ids[tokens:rows] = step.token_ids, 0
        positions[:tokens], positions[tokens:rows] = step.positions, 0
        table_starts[:tokens], table_starts[tokens:rows] = step.table_starts, spare_table
        output_rows[: len(step.output_rows)] = step.output_rows
        bounds[: len(run_bounds)] = run_bounds
        end = self._head + spare_table
        self._host[self._head : end], self._host[end] = step.page_tables, self._spare_page
        # The copy blocks, so the next step cannot overwrite what the device has yet to read.
        self._buffer[: end + 1].copy_(torch.from_numpy(self._host[: end + 1]))

    def _batch(self, rows: int, output_rows: Tensor | None, runs: int, longest_run: int) -> Batch:
        token_ids, positions, table_starts, _, bounds = self._fields
        return Batch(
            token_ids=token_ids[:rows],
            positions=positions[:rows],
            table_starts=table_starts[:rows],
            page_tables=self._buffer[self._head :],
            output_rows=output_rows,
            run_bounds=bounds[: runs + 1],
            longest_run=longest_run,
        )
