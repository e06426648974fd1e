"""Runs sampled text through the decoder once, and fits each matrix to its inputs at the moment that they reach it.

The inputs have passed through the matrices that are already fitted, as they will when the model runs. Only one
matrix's float weights and statistics are in memory at a time, and nothing here knows one family from another.
"""

import ctypes
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.backends.cpu.library import Kernels
from treadle.backends.cpu.memory import reserve
from treadle.backends.interface import Setup
from treadle.backends.operands import Activation, Choices, Layout, Matrix, OwnCacheSpec, Projection
from treadle.backends.reference import ReferenceBackend
from treadle.backends.step import Limits
from treadle.model.decoder import Decoder
from treadle.model.loading import Loader
from treadle.model.parameters import Linear, MatrixSpec, Part
from treadle.runtime import progress
from treadle.runtime.calibration import gptq
from treadle.runtime.calibration.samples import limits_for, sample_text, step_for
from treadle.runtime.placement import threads_for
from treadle.runtime.settings import Settings
from treadle.runtime.source import Source
from treadle.weights.formats import SCHEMES, int4, int8

_LEAST_EXPERT_TOKENS = 1024
_ROWS_AT_ONCE = 1024

_Keep = Callable[[Linear | Part, int4.Int4Weight], None]


def calibrate(source: Source, settings: Settings) -> dict[Linear, int4.Int4Weight]:
    """Every matrix that int4 narrows, but those of an MTP layer."""
    threads, torch_threads = threads_for(settings.threads), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return fit_model(source, sample_text(source, threads), Kernels(threads))
    finally:
        torch.set_num_threads(torch_threads)


def fit_model(source: Source, sequences: Sequence[Sequence[int]], kernels: Kernels) -> dict[Linear, int4.Int4Weight]:
    spec, length = dataclasses.replace(source.spec, predictor=None), max(map(len, sequences))
    limits = limits_for(spec, len(sequences), length, len(sequences) * length)
    total = sum(m.size for m in spec.weights() if isinstance(m, MatrixSpec) and m.role == "layers")
    fitted: dict[Linear, int4.Int4Weight] = {}

    def keep(part: Linear | Part, weight: int4.Int4Weight) -> None:
        if (linear := part.linear) not in fitted:
            fitted[linear] = _room_for(linear)
        room = fitted[linear]
        if isinstance(part, Part):
            room = room[part.rows if part.expert is None else (part.expert, part.rows)]
        room.values[:], room.scales[:], room.units[:] = weight.values, weight.scales, weight.units
        bar.update(math.prod(part.shape))

    backend: Any = _FittingBackend(limits, kernels, keep)
    decoder = Decoder(spec, _LateLoader(source.tensors, backend, SCHEMES["none"]))
    with progress.bar("Calibrating", total, "weight") as bar:
        bar.unit_scale = True
        # With something to show their states to, the decoder takes all tokens through the last layer too.
        backend.prepare(lambda batch: decoder.forward(batch, keep=lambda states: None))(
            step_for(sequences, 0, limits, [])
        )
    return fitted


@dataclasses.dataclass(frozen=True)
class _Unread(Matrix):
    stack: Iterator[Sequence[Projection]]
    """Reads the checkpoint as it is advanced."""
    spec: MatrixSpec | None = None


class _LateLoader(Loader):
    """Tells each matrix where it lies in the checkpoint."""

    def matrix(self, spec: MatrixSpec) -> Matrix:
        matrix = super().matrix(spec)
        return dataclasses.replace(matrix, spec=spec) if isinstance(matrix, _Unread) else matrix


class _FittingBackend(ReferenceBackend):
    def __init__(self, limits: Limits, kernels: Kernels, keep: _Keep) -> None:
        super().__init__(Setup(limits))
        self._kernels, self._keep = kernels, keep
        self._caches: dict[OwnCacheSpec, tuple[Tensor, ...]] = {}

    def matrix(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        return super().matrix(layout, stack) if layout.exact else _Unread(layout, {}, iter(stack))

    def _blocks(self, spec: OwnCacheSpec, count: int) -> tuple[Tensor, ...]:
        # There is no later step, so a layer may overwrite the last one's.
        if spec not in self._caches:
            self._caches[spec] = super()._blocks(spec, count)
        return self._caches[spec]

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if not isinstance(matrix, _Unread):
            return super().linear(x, matrix, residual)
        if not len(x):
            return x  # The head.
        y = self._fit_and_multiply(x, matrix, 0)
        return y if residual is None else y.add_(residual)

    def experts(
        self,
        x: Tensor,
        choices: Choices[Tensor],
        up: Matrix,
        down: Matrix,
        residual: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        total = torch.zeros_like(x) if residual is None else residual.clone()
        others = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0), device="cpu")]
        for expert in range(down.layout.count):
            tokens, places = torch.where(choices.experts == expert)
            # An expert that few chose borrows tokens, or it would be fitted to those few and wrong for any other.
            inputs = torch.cat([x[tokens], others[: max(_LEAST_EXPERT_TOKENS - len(tokens), 0)]])
            inner = self._fit_and_multiply(inputs, up, expert)
            answers = self._fit_and_multiply(self.activate(inner, activation) if activation else inner, down, expert)
            total.index_add_(0, tokens, answers[: len(tokens)] * choices.weights[tokens, places, None])
        return total

    def _fit_and_multiply(self, x: Tensor, matrix: Matrix, index: int) -> Tensor:
        """`index` must be the next of the stack."""
        assert isinstance(matrix, _Unread)
        assert matrix.spec
        _trim_heap()
        projections, layout = next(matrix.stack), matrix.layout
        weights = torch.cat([each.weight for each in projections if isinstance(each.weight, Tensor)])
        fitted, start, restored = gptq.fit(self._kernels, weights, x), 0, []
        for part, projection in zip(matrix.spec.stack[index], projections, strict=True):
            own, start = fitted[start : start + part.shape[0]], start + part.shape[0]
            self._keep(part, own)
            restored.append(Projection(own.restored(layout.inputs), projection.bias))
        if index == layout.count - 1:
            next(matrix.stack, None)  # Lets go of the checkpoint's pages.
        one, y = super().matrix(dataclasses.replace(layout, count=1), [restored]), x.new_empty(len(x), layout.width)
        for rows, out in zip(x.split(_ROWS_AT_ONCE), y.split(_ROWS_AT_ONCE), strict=True):
            out.copy_(super().linear(rows, one))
        return y


def _trim_heap() -> None:
    """Activations leave holes that glibc neither fills nor returns, and the process would grow with every layer."""
    ctypes.CDLL(None).malloc_trim(0)


def _room_for(linear: Linear) -> int4.Int4Weight:
    """Off the heap, where it would pin the large blocks that activations leave free round it."""
    rows, groups = linear.shape[:-1], int8.groups_in(linear.shape[-1])
    sizes = [math.prod(rows) * each for each in (4, groups * 2, groups * int4.HALF)]
    units, scales, values = reserve((sum(sizes),), torch.uint8).split(sizes)
    return int4.Int4Weight(
        int8.SIGNS,
        values.view(*rows, groups, int4.HALF),
        scales.view(torch.int8).view(*rows, groups, 2),
        units.view(torch.float32).view(rows),
    )
