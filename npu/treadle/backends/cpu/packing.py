"""Checkpoint weights to the layout that the kernels read, and each format's kernels."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu import abi
from treadle.backends.cpu.library import Kernels
from treadle.backends.cpu.memory import WeightArena
from treadle.backends.operands import Layout, LowRank, Matrix, Projection
from treadle.weights.formats import Format, Int4Weight, Int8Weight, Rotated, Weight
from treadle.weights.formats.blocks import BlockWeight
from treadle.weights.formats.int8 import SIGNS, groups_in


def _empty(weight: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """With that shape for each group."""
    return torch.empty(*weight.shape[:-1], groups_in(weight.shape[-1]), *shape, dtype=dtype, device="cpu")


def _to_int8(kernels: Kernels, weight: Tensor) -> Int8Weight:
    values, scales = _empty(weight, torch.int8, ops.GROUP), _empty(weight, torch.bfloat16)
    kernels.run(ops.quantize_weights(weight.flatten(0, -2), SIGNS, values.flatten(0, -3), scales.flatten(0, -2)))
    return Int8Weight(SIGNS, values, scales)


def _to_int4(kernels: Kernels, weight: Tensor) -> Int4Weight:
    values, scales = _empty(weight, torch.uint8, ops.HALF), _empty(weight, torch.int8, 2)
    units = torch.empty(weight.shape[:-1], dtype=torch.float32, device="cpu")
    rounded = values.flatten(0, -3), scales.flatten(0, -3), units.flatten()
    kernels.run(ops.round_int4(weight.flatten(0, -2), SIGNS, *rounded))
    return Int4Weight(SIGNS, values, scales, units)


class FormatKernels(NamedTuple):
    quantize_weights: Callable[[Kernels, Tensor], Rotated]
    """The format's `quantize`, many times faster."""
    panel_shape: Callable[[int], tuple[int, ...]]
    """In bytes, for that many groups."""
    pack: Callable[..., abi.Call]
    multiply: Callable[..., abi.Call]


KERNELS: dict[Format, FormatKernels] = {
    Int8Weight: FormatKernels(
        _to_int8,
        lambda groups: (groups, ops.WEIGHT_GROUP_BYTES),
        lambda weight, *place: ops.pack_int8(weight.values, weight.scales, *place),
        ops.linear_int8,
    ),
    Int4Weight: FormatKernels(
        _to_int4,
        lambda groups: (groups * ops.INT4_GROUP_BYTES + 4 * ops.PANEL,),
        lambda weight, *place: ops.pack_int4(weight.values, weight.scales, weight.units, *place),
        ops.linear_int4,
    ),
}


def block_format(layout: Layout) -> ops.BlockFormat | None:
    return ops.BlockFormat[layout.format.name] if layout.format and issubclass(layout.format, BlockWeight) else None


def product(layout: Layout, first_column: int) -> Callable[..., abi.Call]:
    """Only a section of a matrix has a `first_column` but 0."""
    if (format := block_format(layout)) is not None:
        return functools.partial(ops.linear_blocks, format, first_column)
    return KERNELS[layout.format].multiply if layout.format else ops.linear_float


class Packer:
    """Makes a matrix's tensors: `weight`, with `signs` if it is rotated, and `order` and `bias` if it has them."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self._kernels, self._dtype, self._arena = kernels, dtype, WeightArena()

    def pack(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        """Puts projections one after another or, for a gate and its up projection, in turns of half a panel."""
        gated = layout.gate is not None
        first_rows = [0, ops.PANEL // 2] if gated else [0, *itertools.accumulate(layout.outputs[:-1])]
        tensors: dict[str, Tensor] = {}
        for index, projections in enumerate(stack):
            tensors = tensors or self._allocate(layout, projections)
            calls = []
            for projection, row in zip(projections, first_rows, strict=True):
                calls.append(self._place(projection.weight, layout.format, row, gated, tensors["weight"][index]))
                if projection.bias is not None:
                    own = tensors["bias"].view(layout.count, -1, 1, ops.PANEL)[index]
                    calls.append(self._place(projection.bias[:, None], None, row, gated, own))
            self._kernels.run(*calls)
        return Matrix(layout, tensors)

    def pack_update(self, layout: Layout, update: LowRank) -> dict[str, Tensor]:
        """Beside quantised weights it is held in bfloat16, which errs far less than they do."""
        dtype, padding = torch.bfloat16 if layout.format else torch.float32, -update.down.shape[2] % ops.RANK_STEP
        down = functional.pad(update.down, (0, 0, 0, padding)).flatten(1, 2)
        ups = [functional.pad(up, (0, padding)).to(dtype) for up in update.ups]
        plain = replace(layout, format=None, exact=True, inputs=ups[0].shape[2], count=len(down))
        up = self.pack(plain, ([Projection(up[index]) for up in ups] for index in range(len(down)))).tensors["weight"]
        # Packed as a matrix of one column, each output's layer comes to lie where the output does.
        marks = [
            Projection(down.new_full((size, 1), at)) for size, at in zip(layout.outputs, update.layers, strict=True)
        ]
        layers = self.pack(replace(plain, inputs=1, count=1), [marks]).tensors["weight"].view(-1, ops.PANEL)
        bounds = torch.stack(layers.aminmax(dim=1), 1).int()
        return {"down": self._arena.take(down.shape, dtype).copy_(down), "up": up, "layers": layers, "bounds": bounds}

    def adopt(self, matrix: Matrix) -> Matrix:
        """Copies an engine's weights out of their file, whose pages are small and on whichever node read them."""
        stored = matrix.tensors["weight"]
        return Matrix(matrix.layout, matrix.tensors | {"weight": self._take(stored.shape, stored.dtype, stored)})

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype, source: Tensor | None = None) -> Tensor:
        """The system clears a huge page in the thread that first writes to it, so all threads share that work."""
        weight = self._arena.take(shape, dtype)
        copied = None if source is None else source.flatten().view(torch.uint8)
        self._kernels.run(ops.first_touch(copied, weight.flatten().view(torch.uint8)))
        return weight

    def _allocate(self, layout: Layout, projections: Sequence[Projection]) -> dict[str, Tensor]:
        panels = -(-sum(layout.outputs) // (ops.PANEL * ops.BLOCK_PANELS)) * ops.BLOCK_PANELS
        weights: list[Any] = [projection.weight for projection in projections]
        tensors = {}
        if layout.format and issubclass(layout.format, BlockWeight):
            spans = layout.inputs // layout.format.block, int(layout.format.bytes_per_weight * layout.format.block)
            tensors["weight"] = self._take((layout.count, panels, spans[0], spans[1] * ops.PANEL), torch.uint8)
            tensors |= {} if weights[0].order is None else {"order": weights[0].order}
        elif layout.format:
            panel = KERNELS[layout.format].panel_shape(groups_in(layout.inputs))
            tensors["weight"] = self._take((layout.count, panels, *panel), torch.uint8)
            tensors["signs"] = SIGNS if isinstance(weights[0], Tensor) else weights[0].signs
        else:
            dtype, stored = torch.float32 if layout.exact else self._dtype, {weight.dtype for weight in weights}
            if dtype == torch.float32 and len(stored) == 1:
                dtype = stored.pop()  # The kernels compute in float32, so widening would change only the speed.
            tensors["weight"] = self._take((layout.count, panels, layout.inputs, ops.PANEL), dtype)
        if projections[0].bias is not None:
            tensors["bias"] = self._arena.take((layout.count * panels, ops.PANEL), torch.float32)
        return tensors

    def _place(self, weight: Weight, format: Format | None, row: int, interleave: bool, out: Tensor) -> abi.Call:
        if isinstance(weight, Tensor):
            if format is None:
                return ops.pack_float(weight.to(out.dtype).contiguous(), row, interleave, out)
            if format is Int8Weight:  # In one pass, since every start from a Hugging Face folder waits for it.
                return ops.quantize_and_pack(weight, SIGNS, row, interleave, out)
            weight = KERNELS[format].quantize_weights(self._kernels, weight)
        if isinstance(weight, BlockWeight):
            return ops.pack_blocks(ops.BlockFormat[weight.name], weight.spans.contiguous(), row, interleave, out)
        return KERNELS[type(weight)].pack(weight, row, interleave, out)
