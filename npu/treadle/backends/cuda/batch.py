"""A step's integers on the device, at addresses that never change."""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.cuda.transfers import pinned
from treadle.backends.reference import TensorBatch
from treadle.backends.step import Limits, Step

_FIELDS = 5
_BLOCK = 256


@dataclass
class CudaBatch(TensorBatch):
    """All tensors are int32."""

    tables: list[tuple[Tensor, Tensor]]
    """Each group's `Step.table`."""
    bounds: Tensor
    """`Step.bounds`. In a graph it has a chunk for each row, and the last may be empty."""
    run_bounds: Tensor
    """`[runs + 1]`. A run is consecutive tokens of one sequence, which attend together."""
    longest_run: int

    def _holding(self, step: Step) -> "CudaBatch":
        def ints(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.positions.device)

        tables = [(ints(starts), ints(entries)) for starts, entries in map(step.table, range(len(self.tables)))]
        bounds, longest = ints(step.bounds), max(len(chunk.token_ids) for chunk in step.chunks)
        return CudaBatch(step, self.token_ids, ints(step.positions), None, tables, bounds, bounds, longest)


class Stage:
    """One buffer, which one copy fills, and which every batch views. The groups' tables lie end to end."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        stride, fields = (limits.tokens + 4) // 4 * 4, _FIELDS + len(limits.blocks)  # Each is 16-byte aligned.
        self._head, self._padding = fields * stride, limits.padding()
        self._host = np.zeros(self._head + len(limits.blocks) * limits.table_entries, np.int32)
        self._host_fields = self._host[: self._head].reshape(fields, stride)
        self._buffer = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        self._fields = self._buffer[: self._head].view(fields, stride).unbind()
        self._host_fields[_FIELDS - 1] = np.arange(stride)

    def load(self, step: Step, rows: int) -> None:
        """Pads the step to `rows` tokens."""
        padded = Step([*step.chunks, *[self._padding] * (rows - len(step.token_ids))])
        bounds, end = padded.bounds + [rows] * (rows - len(padded.chunks)), self._head
        for field, values in enumerate((padded.token_ids, padded.positions, step.output_rows, bounds)):
            self._host_fields[field, : len(values)] = values
        for group, field in enumerate(self._host_fields[_FIELDS:]):
            starts, entries = padded.table(group)
            field[:rows], self._host[end : end + len(entries)] = np.add(starts, end - self._head), entries
            end += len(entries)
        # In the stream's order, so it lands once the step before has read the buffer.
        self._buffer[:end].copy_(pinned(torch.from_numpy(self._host[:end]), self._buffer.device), non_blocking=True)

    def padded(self, rows: int) -> CudaBatch:
        """What `load` gives, now or later, with each token a run. Nothing in it depends on the step."""
        _, _, _, bounds, counting = self._fields[:_FIELDS]
        return self._batch(Step(), rows, None, bounds[: rows + 1], counting[: rows + 1], 1)

    def packed(self, step: Step) -> CudaBatch:
        """Loads the step as it is."""
        self.load(step, rows := len(step.token_ids))
        bounds, longest = self._fields[3][: len(step.bounds)], max(len(chunk.token_ids) for chunk in step.chunks)
        return self._batch(step, rows, self.output_rows(step), bounds, bounds, longest)

    def output_rows(self, step: Step) -> Tensor:
        """Of the step that was loaded last."""
        return self._fields[2][: len(step.output_rows)]

    def _batch(
        self, step: Step, rows: int, outputs: Tensor | None, bounds: Tensor, runs: Tensor, longest: int
    ) -> CudaBatch:
        tables = [(starts[:rows], self._buffer[self._head :]) for starts in self._fields[_FIELDS:]]
        return CudaBatch(step, self._fields[0][:rows], self._fields[1][:rows], outputs, tables, bounds, runs, longest)


def feed(batch: CudaBatch, drawn: Tensor) -> None:
    """Replaces the batch's stand-ins with the tokens that the step before drew."""
    count = len(batch.token_ids)
    _feed[(triton.cdiv(count, _BLOCK),)](batch.token_ids, drawn, count, BLOCK=_BLOCK)


@triton.jit(do_not_specialize=["count"])
def _feed(token_ids: tl.tensor, drawn: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(token_ids + rows, rows < count, 0)
    # NO_TOKEN has failed its request, but this step must still look up a token that exists.
    tl.store(token_ids + rows, tl.maximum(tl.load(drawn + (-1 - ids), ids < 0, 0), 0), ids < 0)
