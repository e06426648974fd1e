"""From a checkpoint's projections to a `Matrix` on the device.

Its tensors are `weight`, `[count, outputs, inputs]`, and perhaps a float32 `bias`, `[count, outputs]`. An int8 weight
has its inputs padded to whole groups, and comes with `scales`, `[count, groups, outputs]`, and its `rotation`.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from treadle.backends.operands import Layout, Matrix, Projection
from treadle.weights.formats import int8

# Quantising takes several float32 copies, and the cache has the rest of the memory.
_WEIGHTS_AT_ONCE = 1 << 24


def pack(layout: Layout, stack: Iterable[Sequence[Projection]], dtype: torch.dtype, device: torch.device) -> Matrix:
    shape, groups = (layout.count, sum(layout.outputs)), int8.groups_in(layout.inputs)
    is_int8, dtype = layout.format is not None, torch.float32 if layout.exact else dtype
    if is_int8:
        tensors = {
            "weight": torch.empty(*shape, groups * int8.GROUP, dtype=torch.int8, device=device),
            "scales": torch.empty(layout.count, groups, shape[1], dtype=torch.bfloat16, device=device),
        }
    else:
        tensors = {"weight": torch.empty(*shape, layout.inputs, dtype=dtype, device=device)}
    for index, projections in enumerate(stack):
        start = 0
        for projection, outputs in zip(projections, layout.outputs, strict=True):
            rows, start = slice(start, start + outputs), start + outputs
            if projection.bias is not None:
                if "bias" not in tensors:
                    tensors["bias"] = torch.zeros(shape, dtype=torch.float32, device=device)
                tensors["bias"][index, rows].copy_(projection.bias)
            weight = tensors["weight"][index, rows]
            if isinstance(projection.weight, Tensor) and not is_int8:
                weight.copy_(projection.weight)
                continue
            assert isinstance(projection.weight, Tensor | int8.Int8Weight)
            for some, part in _quantized(projection.weight, device):
                weight[some].copy_(part.values.flatten(1))
                tensors["scales"][index, :, rows][:, some].copy_(part.scales.T)
                if "rotation" not in tensors:
                    tensors["rotation"] = int8.rotation(part.signs).to(device, dtype)
    return Matrix(layout, tensors)


def _quantized(weight: Tensor | int8.Int8Weight, device: torch.device) -> Iterator[tuple[slice, int8.Int8Weight]]:
    if isinstance(weight, int8.Int8Weight):
        yield slice(None), weight
        return
    count = max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
    for start in range(0, len(weight), count):
        yield slice(start, start + count), int8.Int8Weight.quantize(weight[start : start + count].to(device))
