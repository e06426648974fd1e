"""Products with a `Matrix`: cuBLAS for one plain matrix, and a kernel for int8 weights and for grouped experts."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.operands import Matrix
from treadle.weights.formats import int8

_GROUP = tl.constexpr(int8.GROUP)
_FEW_ROWS, _MANY_ROWS = 16, 64
_FINISHED_AT_ONCE = 1024


@dataclass(frozen=True)
class Groups:
    """Which of a stack's matrices makes each row of a product."""

    order: Tensor
    """The rows, sorted by matrix."""
    bounds: Tensor
    """`[count + 1]`: each matrix's stretch of `order`."""


def multiply(x: Tensor, matrix: Matrix, residual: Tensor | None) -> Tensor:
    layout, weight, bias = matrix.layout, matrix.tensors["weight"], matrix.tensors.get("bias")
    if not len(x):
        return x.new_empty(0, layout.width)
    if weight.dtype == torch.int8:
        return _launch(x, matrix, residual, groups=None)
    if bias is None and not layout.gate:
        # With beta at 0, what the new rows held is not read.
        out, beta = (x.new_empty(len(x), layout.width), 0) if residual is None else (residual, 1)
        return out.addmm_(x, weight[0].T, beta=beta, alpha=layout.scale)
    out = x.new_empty(len(x), layout.width)
    _finish[(len(x), triton.cdiv(layout.width, _FINISHED_AT_ONCE))](
        x @ weight[0].T,
        bias,
        residual,
        out,
        float(layout.scale),
        WIDTH=layout.width,
        OUTPUTS=sum(layout.outputs),
        GATE=layout.gate,
        BLOCK=_FINISHED_AT_ONCE,
    )
    return out


def multiply_groups(x: Tensor, matrix: Matrix, groups: Groups) -> Tensor:
    """If the product has n times the rows of `x`, each of those makes n consecutive ones."""
    return _launch(x, matrix, None, groups)


def _launch(x: Tensor, matrix: Matrix, residual: Tensor | None, groups: Groups | None) -> Tensor:
    layout, tensors = matrix.layout, matrix.tensors
    if "rotation" in tensors:
        x = torch.nn.functional.pad(x, (0, padding)) if (padding := -layout.inputs % int8.GROUP) else x
        x = (x.view(-1, int8.GROUP) @ tensors["rotation"]).view(x.shape)
    rows = len(groups.order) if groups else len(x)
    # With few rows, reading weights is the work: narrow tiles make more programs, and long steps more loads at once.
    is_few, is_wide = rows <= _FEW_ROWS * layout.count, x.dtype == torch.float32
    block_rows, block_columns = (_FEW_ROWS, 32) if is_few or is_wide else (_MANY_ROWS, 64)
    unroll = 1 if is_wide or not is_few else 2 if layout.gate else 4
    # Each matrix's last tile may be all but empty. This bound needs no count from the device.
    tiles = min(rows, rows // block_rows + layout.count) if groups else triton.cdiv(rows, block_rows)
    out = x.new_empty(rows, layout.width)
    _matmul[(tiles, triton.cdiv(layout.width, block_columns))](
        x,
        tensors["weight"],
        tensors.get("scales"),
        tensors.get("bias"),
        residual,
        out,
        groups.order if groups else None,
        groups.bounds if groups else None,
        rows,
        float(layout.scale),
        INPUTS=x.shape[1],
        WIDTH=layout.width,
        OUTPUTS=sum(layout.outputs),
        GATE=layout.gate,
        COUNT=layout.count,
        COPIES=rows // len(x),
        BLOCK_COUNT=triton.next_power_of_2(layout.count),
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        UNROLL=unroll,
        num_warps=4,
        num_stages=3,
    )
    return out


@triton.jit
def _activate(x: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    # GELU's (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
    return x * tl.sigmoid(x if GATE == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _finish(
    products: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """What cuBLAS leaves undone: the bias, the scale, the gate and the residual."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    y = tl.load(products + row * OUTPUTS + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, inside, 0.0)
    y *= scale
    if GATE is not None:
        up = tl.load(products + row * OUTPUTS + WIDTH + columns, inside, 0.0).to(tl.float32)
        if bias is not None:
            up += tl.load(bias + WIDTH + columns, inside, 0.0)
        y = _activate(y, GATE) * (up * scale)
    if residual is not None:
        y += tl.load(residual + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y, inside)


@triton.jit
def _find_tile(
    tile: tl.tensor, bounds: tl.tensor, COUNT: tl.constexpr, BLOCK_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's matrix, where it starts in the order, and where its matrix stops. All are 0 for a tile too many."""
    matrices = tl.arange(0, BLOCK_COUNT)
    starts, stops = tl.load(bounds + matrices, matrices < COUNT, 0), tl.load(bounds + matrices + 1, matrices < COUNT, 0)
    tiles = (stops - starts + BLOCK_ROWS - 1) // BLOCK_ROWS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    is_own = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(is_own * matrices, 0), tl.sum(is_own * (starts + within * BLOCK_ROWS), 0), tl.sum(is_own * stops, 0)


@triton.jit(do_not_specialize=["row_count"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    row_count: tl.tensor,
    scale: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    COUNT: tl.constexpr,
    COPIES: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """An int8 value is exact in every float type, so a group's product is scaled after it is summed, in float32."""
    if order is None:
        matrix, start, stop = 0, tl.program_id(0) * BLOCK_ROWS, row_count
    else:
        matrix, start, stop = _find_tile(tl.program_id(0), bounds, COUNT, BLOCK_COUNT, BLOCK_ROWS)
    if start >= stop:
        return
    rows = start + tl.arange(0, BLOCK_ROWS)
    is_row = rows < stop
    if order is not None:
        rows = tl.load(order + rows, is_row, 0)
    columns = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    is_column = columns < WIDTH
    first_output = tl.cast(matrix, tl.int64) * OUTPUTS
    inputs = x + (rows // COPIES).to(tl.int64)[:, None] * INPUTS
    weights = weight + (first_output + columns) * INPUTS
    up_weights = weight + (first_output + WIDTH + columns) * INPUTS

    y = tl.full([BLOCK_ROWS, BLOCK_COLUMNS], 0.0, tl.float32)
    up = tl.full([BLOCK_ROWS, BLOCK_COLUMNS], 0.0, tl.float32)
    for first_group in range(0, (INPUTS + _GROUP - 1) // _GROUP, UNROLL):
        for step in tl.static_range(UNROLL):
            group = first_group + step
            k = group * _GROUP + tl.arange(0, _GROUP)
            values = tl.load(inputs + k[None, :], is_row[:, None] & (k[None, :] < INPUTS), 0.0)
            inside = (k[:, None] < INPUTS) & is_column
            tile = tl.load(weights + k[:, None], inside, 0).to(values.dtype)
            if scales is None:
                y = tl.dot(values, tile, y, input_precision="ieee")
            else:
                own_scales = scales + first_output * (INPUTS // _GROUP) + group * OUTPUTS + columns
                has_scale = is_column & (group * _GROUP < INPUTS)
                y += tl.dot(values, tile, input_precision="ieee") * tl.load(own_scales, has_scale, 0.0).to(tl.float32)
            if GATE is not None:
                tile = tl.load(up_weights + k[:, None], inside, 0).to(values.dtype)
                if scales is None:
                    up = tl.dot(values, tile, up, input_precision="ieee")
                else:
                    up_scales = tl.load(own_scales + WIDTH, has_scale, 0.0).to(tl.float32)
                    up += tl.dot(values, tile, input_precision="ieee") * up_scales

    if bias is not None:
        y += tl.load(bias + first_output + columns, is_column, 0.0)
    y *= scale
    if GATE is not None:
        if bias is not None:
            up += tl.load(bias + first_output + WIDTH + columns, is_column, 0.0)
        y = _activate(y, GATE) * (up * scale)
    places, is_place = rows.to(tl.int64)[:, None] * WIDTH + columns, is_row[:, None] & is_column
    if residual is not None:
        y += tl.load(residual + places, is_place, 0.0).to(tl.float32)
    tl.store(out + places, y, is_place)
