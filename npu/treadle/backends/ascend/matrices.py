"""Matrices in the forms that Ascend multiplies: 16-bit, W8A16 and W8A8, alone or as a stack of experts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backends.ascend.device import resident, torch_npu
from treadle.backends.ascend.operator_limits import HALF_TYPES, MOST_WIDTH, takes_nz
from treadle.backends.operands import Layout, Matrix, Projection

_NZ = 29
_PART = 32768  # Outputs of one call, where a quantised matrix has too many: a head, usually.


@dataclass(frozen=True)
class Form:
    dtype: torch.dtype
    int8_weights: bool = False
    int8_inputs: bool = False
    nz: bool = False


@dataclass(frozen=True)
class NpuMatrix(Matrix):
    """`weight` is `[inputs, outputs]`, and `scales`, `offsets` and `bias` are `[outputs]`. Experts add a first axis."""

    form: Form


def pack(layout: Layout, stack: Iterable[Sequence[Projection]], form: Form, device: torch.device) -> NpuMatrix:
    outputs = sum(layout.outputs)
    shape = (layout.count, outputs, layout.inputs)
    weight = torch.empty(shape, dtype=torch.int8 if form.int8_weights else form.dtype, device=device)
    # W8A16 wants scales of the inputs' type. Grouped W8A8 pairs float32 scales with float16 results.
    scale_type = torch.float32 if form.int8_inputs and form.dtype == torch.float16 else form.dtype
    tensors = {"scales": torch.empty(shape[:2], dtype=scale_type, device=device)} if form.int8_weights else {}
    for index, projections in enumerate(stack):
        rows = torch.cat([_floats(projection, layout).to(device) for projection in projections])
        if form.int8_weights:
            rows = rows.float()
            scales = (rows.abs().amax(1) / 127).clamp(min=torch.finfo(scale_type).tiny).to(scale_type)
            tensors["scales"][index], rows = scales, (rows / scales[:, None]).round().clamp(-127, 127)
        weight[index] = rows
        if biases := [projection.bias for projection in projections if projection.bias is not None]:
            tensors["bias"] = torch.cat(biases).to(device, form.dtype)[None]
    tensors["weight"] = weight.transpose(1, 2)
    if layout.count == 1:
        tensors = {name: tensor[0] for name, tensor in tensors.items()}
    elif form.int8_weights and not form.int8_inputs:
        tensors["offsets"] = torch.zeros_like(tensors["scales"])
    # W8A16 takes NZ only in a graph, and prefill is eager. A matrix that is cut in parts needs plain strides.
    is_whole = not form.int8_weights or (form.int8_inputs and outputs <= MOST_WIDTH)
    if form.nz and form.dtype in HALF_TYPES and is_whole and takes_nz(layout, form.int8_weights):
        tensors["weight"] = torch_npu().npu_format_cast(tensors["weight"].contiguous(), _NZ)
    return NpuMatrix(layout, {name: resident(tensor) for name, tensor in tensors.items()}, form)


def multiply(x: Tensor, matrix: NpuMatrix) -> Tensor:
    """By a single matrix."""
    tensors, form = matrix.tensors, matrix.form
    if not form.int8_weights:
        weight = tensors["weight"]
        return _finish(torch.addmm(tensors["bias"], x, weight) if "bias" in tensors else x @ weight, matrix.layout)
    npu, parts = torch_npu(), [(tensors["weight"], tensors["scales"])]
    if sum(matrix.layout.outputs) > MOST_WIDTH:
        parts = list(zip(tensors["weight"].split(_PART, 1), tensors["scales"].split(_PART), strict=True))
    if form.int8_inputs:
        x, x_scales = npu.npu_dynamic_quant(x)
        products = [npu.npu_quant_matmul(x, *part, pertoken_scale=x_scales, output_dtype=form.dtype) for part in parts]
    else:
        products = [npu.npu_weight_quant_batchmatmul(x, *part) for part in parts]
    y = products[0] if len(products) == 1 else torch.cat(products, 1)
    return _finish(y + tensors["bias"] if "bias" in tensors else y, matrix.layout)


def multiply_groups(x: Tensor, matrix: NpuMatrix, counts: Tensor) -> Tensor:
    """`x` is sorted by expert, and `counts` has each one's number of rows."""
    npu, tensors, form = torch_npu(), matrix.tensors, matrix.form
    scaling: dict[str, object] = {}
    if form.int8_inputs:
        x, x_scales = npu.npu_dynamic_quant(x)
        scaling = {"scale": [tensors["scales"]], "per_token_scale": [x_scales], "output_dtype": form.dtype}
    elif form.int8_weights:
        scaling = {"antiquant_scale": [tensors["scales"]], "antiquant_offset": [tensors["offsets"]]}
    (y,) = npu.npu_grouped_matmul(
        [x], [tensors["weight"]], group_list=counts, group_list_type=1, group_type=0, split_item=3, **scaling
    )
    return _finish(y, matrix.layout)


def _floats(projection: Projection, layout: Layout) -> Tensor:
    """Treadle's own int8 is rotated and scaled by groups, which the operators do not take."""
    weight = projection.weight
    return weight if isinstance(weight, Tensor) else weight.restored(layout.inputs)


def _finish(y: Tensor, layout: Layout) -> Tensor:
    if layout.scale != 1:
        y = y * layout.scale
    if layout.gate == "silu":
        y = torch_npu().npu_swiglu(y)
    elif layout.gate:
        gate, up = y.chunk(2, dim=-1)
        y = functional.gelu(gate, approximate="tanh") * up
    return y
