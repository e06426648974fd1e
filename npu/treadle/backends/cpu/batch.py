"""A step's inputs, at addresses that recorded calls can keep."""

from collections.abc import Callable

import numpy as np
import torch

from treadle.backends.cpu.memory import reserve
from treadle.backends.operands import Batch
from treadle.backends.step import Limits, Step


class CpuBatch(Batch):
    def __init__(self, limits: Limits) -> None:
        super().__init__(Step())
        table_sizes = [limits.tokens, limits.table_entries] * len(limits.blocks)
        sizes = [3, *[limits.tokens] * 3, limits.tokens + 1, *table_sizes]
        tensors = [reserve((size,), torch.int32) for size in sizes]
        counts, self.token_ids, self.positions, self.output_rows, self.bounds, *tables = tensors
        self.tokens, self.outputs, self.sequences = counts.split(1)
        self.tables = list(zip(tables[::2], tables[1::2], strict=True))
        """Each group's `Step.table`."""
        self.adapters, self.output_adapters = (reserve((limits.tokens,), torch.int32) for _ in range(2))
        """Of each token, and of each output row."""
        self._has_adapters = False
        self.token_types, self.last_positions = (reserve((limits.tokens,), torch.int32) for _ in range(2))
        """In an encoder, each token's type, and the position at which its chunk ends."""
        # Filled through NumPy, whose assignments cost a tenth of torch's.
        self._arrays = [tensor.numpy() for tensor in tensors]
        self._limits = limits
        self._views: dict[Callable[[Step], Step], CpuBatch] = {}

    def view(self, derive: Callable[[Step], Step]) -> "CpuBatch":
        if derive not in self._views:
            self._views[derive] = CpuBatch(self._limits)
            self._views[derive].fill(derive(self.step))  # An eager step is already under way.
        return self._views[derive]

    def fill(self, step: Step) -> None:
        for derive, view in self._views.items():
            view.fill(derive(step))
        self.step, counts = step, [len(step.token_ids), len(step.output_rows), len(step.chunks)]
        lists = [counts, step.token_ids, step.positions, step.output_rows, step.bounds]
        for group in range(len(self.tables)):
            lists += step.table(group)
        for array, values in zip(self._arrays, lists, strict=True):
            array[: len(values)] = values
        if count := len(step.token_types):
            lengths = np.diff(step.bounds)
            self.token_types.numpy()[:count] = step.token_types
            self.last_positions.numpy()[:count] = np.repeat(lengths - 1, lengths)
        # Once none has one, the zeros can stay.
        self._has_adapters, had_adapters = any(chunk.adapter for chunk in step.chunks), self._has_adapters
        if self._has_adapters or had_adapters:
            adapters = self.adapters.numpy()
            adapters[:] = 0
            for rows, chunk in step.by_chunk():
                adapters[rows] = chunk.adapter
            outputs = self.output_adapters.numpy()
            outputs[:] = 0
            outputs[: len(step.output_rows)] = adapters[step.output_rows]
