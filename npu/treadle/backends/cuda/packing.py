"""From a checkpoint's projections to a `Matrix` on the device.

Its tensors are `weight`, `[count, outputs, inputs]`, and perhaps a float32 `bias`, `[count, outputs]`. A quantised one
has those of `codes.encode` in the same way, and may have the `rotation` or the `order` that its inputs need.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from treadle.backends.cuda.codes import encode
from treadle.backends.operands import Layout, Matrix, Projection
from treadle.weights.formats import Format, Int4Weight, Quantized, Rotated, Weight, int4, int8
from treadle.weights.formats.blocks import BlockWeight

# Quantising takes several float32 copies, and the cache has the rest of the memory.
_WEIGHTS_AT_ONCE = 1 << 24


def pack(layout: Layout, stack: Iterable[Sequence[Projection]], dtype: torch.dtype, device: torch.device) -> Matrix:
    shape, dtype = (layout.count, sum(layout.outputs)), torch.float32 if layout.exact else dtype
    tensors: dict[str, Tensor] = {}

    def put(name: str, place: tuple[int, slice], values: Tensor, dtype: torch.dtype) -> None:
        if name not in tensors:
            tensors[name] = torch.zeros(*shape, *values.shape[1:], dtype=dtype, device=device)
        tensors[name][place][: len(values)].copy_(values)

    for index, projections in enumerate(stack):
        start = 0
        for projection, outputs in zip(projections, layout.outputs, strict=True):
            if projection.bias is not None:
                put("bias", (index, slice(start, None)), projection.bias, torch.float32)
            if not layout.format:
                assert isinstance(projection.weight, Tensor)
                put("weight", (index, slice(start, None)), projection.weight, dtype)
            else:
                for first, part in _parts(projection.weight, layout.format, outputs, layout.inputs, device):
                    if "weight" not in tensors:
                        tensors |= _for_inputs(part, dtype)
                    for name, values in encode(part).items():
                        put(name, (index, slice(start + first, None)), values, values.dtype)
            start += outputs
    return Matrix(layout, tensors)


def _parts(
    weight: Weight, format: Format, rows: int, width: int, device: torch.device
) -> Iterator[tuple[int, Quantized]]:
    """Some rows at a time, on the device and in the format, each with the number of the first."""
    count = max(_WEIGHTS_AT_ONCE // width, 1)
    for first in range(0, rows, count):
        part = weight[first : first + count]
        if isinstance(part, Tensor):
            assert issubclass(format, Rotated)
            yield first, format.quantize(part.to(device))
        else:
            moved = {name: each.to(device) for name, each in vars(part).items() if each is not None}
            yield first, dataclasses.replace(part, **moved)


def _for_inputs(weight: Quantized, dtype: torch.dtype) -> dict[str, Tensor]:
    if isinstance(weight, Rotated):
        rotation = int8.rotation(weight.signs)
        return {
            "rotation": (int4.halves(rotation).flatten(1) if isinstance(weight, Int4Weight) else rotation).to(dtype)
        }
    return {"order": weight.order} if isinstance(weight, BlockWeight) and weight.order is not None else {}
