"""Checkpoint weights to the layout that the kernels read."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu import abi
from treadle.backends.cpu.library import Kernels
from treadle.backends.cpu.memory import WeightArena
from treadle.backends.interface import Formats, Layout, Matrix, Projection
from treadle.quant import int4, int8


class Packer:
    """Makes a matrix's tensors: `weight`, with `signs` if it is quantised, and `bias` if it has one."""

    def __init__(self, kernels: Kernels, formats: Formats) -> None:
        self._kernels = kernels
        self._formats = formats
        self._arena = WeightArena()

    def pack(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        """Puts projections one after another or, for a gate and its up projection, in turns of half a panel."""
        gated = layout.gate is not None
        first_rows = [0, ops.PANEL // 2] if gated else [0, *itertools.accumulate(layout.outputs[:-1])]
        tensors: dict[str, torch.Tensor] = {}
        for index, projections in enumerate(stack):
            tensors = tensors or self._allocate(layout, projections)
            calls = []
            for projection, first_row in zip(projections, first_rows, strict=True):
                weight = projection.weight
                if isinstance(weight, torch.Tensor) and is_int4(tensors["weight"]):
                    weight = round_weights(self._kernels, weight)
                calls.append(_place(weight, first_row, gated, tensors["weight"][index]))
                if projection.bias is not None:
                    calls.append(_place(projection.bias[:, None], first_row, gated, tensors["bias"][:, None]))
            self._kernels.run(*calls)
        return Matrix(layout, tensors)

    def _allocate(self, layout: Layout, projections: Sequence[Projection]) -> dict[str, torch.Tensor]:
        panels = -(-sum(layout.outputs) // (ops.PANEL * ops.BLOCK_PANELS)) * ops.BLOCK_PANELS
        weights = [projection.weight for projection in projections]
        tensors = {}
        if self._formats.int8 and not layout.exact:
            groups, narrow = -(-layout.inputs // ops.GROUP), self._formats.int4 and not projections[0].keeps_int8
            panel = (groups * ops.INT4_GROUP_BYTES + 4 * ops.PANEL,) if narrow else (groups, ops.WEIGHT_GROUP_BYTES)
            tensors["weight"] = self._arena.take((layout.count, panels, *panel), torch.uint8)
            tensors["signs"] = int8.SIGNS if isinstance(weights[0], torch.Tensor) else weights[0].signs
        else:
            dtype = torch.float32 if layout.exact else self._formats.dtype
            stored = {weight.dtype for weight in weights if isinstance(weight, torch.Tensor)}
            if dtype == torch.float32 and len(stored) == 1:
                dtype = stored.pop()  # The kernels compute in float32, so widening would change only the speed.
            tensors["weight"] = self._arena.take((layout.count, panels, layout.inputs, ops.PANEL), dtype)
        if projections[0].bias is not None:
            tensors["bias"] = self._arena.take((panels, ops.PANEL), torch.float32)
        return tensors


def is_int4(packed: torch.Tensor) -> bool:
    """Only int4 has no dimension for its groups, since each panel ends with its units."""
    return packed.dim() == 3


def quantize_weights(kernels: Kernels, weight: torch.Tensor) -> int8.Int8Weight:
    """`int8.quantize_weights`, with the very bits that `Packer` gives the same weights."""
    groups = -(-weight.shape[-1] // ops.GROUP)
    values = torch.empty(*weight.shape[:-1], groups, ops.GROUP, dtype=torch.int8, device="cpu")
    scales = torch.empty(values.shape[:-1], dtype=torch.bfloat16, device="cpu")
    kernels.run(ops.quantize_weights(weight.flatten(0, -2), int8.SIGNS, values.flatten(0, -3), scales.flatten(0, -2)))
    return int8.Int8Weight(values, scales, int8.SIGNS)


def round_weights(kernels: Kernels, weight: torch.Tensor) -> int4.Int4Weight:
    """`int4.round_weights`, many times faster."""
    groups = -(-weight.shape[-1] // ops.GROUP)
    values = torch.empty(*weight.shape[:-1], groups, ops.HALF, dtype=torch.uint8, device="cpu")
    scales = torch.empty(*weight.shape[:-1], groups, 2, dtype=torch.int8, device="cpu")
    units = torch.empty(weight.shape[:-1], dtype=torch.float32, device="cpu")
    rounded = values.flatten(0, -3), scales.flatten(0, -3), units.flatten()
    kernels.run(ops.round_int4(weight.flatten(0, -2), int8.SIGNS, *rounded))
    return int4.Int4Weight(values, scales, units, int8.SIGNS)


def _place(
    weight: torch.Tensor | int8.Int8Weight | int4.Int4Weight, first_row: int, interleave: bool, out: torch.Tensor
) -> abi.Call:
    if isinstance(weight, int4.Int4Weight):
        return ops.pack_int4(weight.values, weight.scales, weight.units, first_row, interleave, out)
    if isinstance(weight, int8.Int8Weight):
        return ops.pack_int8(weight.values, weight.scales, first_row, interleave, out)
    if out.dtype == torch.uint8:
        return ops.quantize_and_pack(weight, int8.SIGNS, first_row, interleave, out)
    return ops.pack_float(weight.to(out.dtype).contiguous(), first_row, interleave, out)
