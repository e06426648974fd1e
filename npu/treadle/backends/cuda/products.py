"""The kernels that multiply by a `Matrix`, in any format, with the bias, the gate and the residual fused.

With a gate, a tile's neighbouring rows of weights are a gate's and the value's that it multiplies.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.codes import LIFT, RUN, boost, plane, restored, scale_and_zero
from treadle.backends.cuda.inputs import level_sums


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _gated(gates: tl.tensor, values: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    return (gates * tl.sigmoid(gates) if GATE == "silu" else gelu_tanh(gates)) * values


@triton.jit
def _weight_rows(
    matrix: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr, GATE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Counted through the whole stack. Those past a matrix's end repeat its last, and their results are not stored."""
    SIDES: tl.constexpr = 1 if GATE is None else 2
    places = block * BLOCK + tl.arange(0, BLOCK)
    return (tl.cast(matrix, tl.int64) * SIDES + places % SIDES) * WIDTH + tl.minimum(places // SIDES, WIDTH - 1)


@triton.jit
def _store(
    y: tl.tensor,
    weight_rows: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    block: tl.tensor,
    units: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """`y` is `[rows, weight_rows]`."""
    if units is not None:
        y *= tl.load(units + weight_rows)[None, :]
    if bias is not None:
        y += tl.load(bias + weight_rows)[None, :]
    y *= scale
    if GATE is not None:
        gates, values = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
        y = _gated(gates, values, GATE)
    columns = (block * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    places, inside = rows.to(tl.int64)[:, None] * WIDTH + columns, is_row[:, None] & (columns < WIDTH)
    if residual is not None:
        y += tl.load(residual + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, y, inside)


@triton.jit(do_not_specialize=["row_count"])
def vector_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    units: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    matrices: tl.tensor,
    row_count: tl.tensor,
    scale: tl.tensor,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    COPIES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_FLOAT: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> None:
    """A program takes one row, and needs no tensor core. A thread has one run of each of a few rows of weights.

    It asks for the next runs before it works on these. With `steps`, the inputs are integers, and words have 32 bits.
    """
    PLANES: tl.constexpr = 16 // BITS if BITS else 1
    LANES: tl.constexpr = RUN if steps is None else RUN // 2
    RUNS: tl.constexpr = (WORDS + RUN - 1) // RUN
    ROW: tl.constexpr = WORDS * LANES // RUN
    row, block, matrix = tl.program_id(0) % row_count, tl.program_id(0) // row_count, 0
    if matrices is not None:
        matrix = tl.load(matrices + row)
    weight_rows = _weight_rows(matrix, block, WIDTH, GATE, BLOCK_COLUMNS)
    first_runs, lanes = tl.arange(0, BLOCK_RUNS)[None, :, None], tl.arange(0, LANES)[None, None, :]
    own_words = weight + weight_rows[:, None, None] * ROW
    next_words = tl.load(own_words + first_runs * LANES + lanes, first_runs * LANES + lanes < ROW, 0)
    if BITS:
        own_scales = scales + weight_rows[:, None, None] * (WORDS * PLANES // GROUP)
        next_scales = tl.load(own_scales + first_runs // (GROUP // (RUN * PLANES)), first_runs < RUNS, 0)
    source = (row // COPIES).to(tl.int64)
    inputs = x + source * INPUTS

    sums = tl.full([BLOCK_COLUMNS, BLOCK_RUNS, 1], 0.0, tl.float32)
    for first in range(0, RUNS, BLOCK_RUNS):
        runs, words = first + first_runs, next_words
        places, ahead = runs * LANES + lanes, runs + BLOCK_RUNS
        if BITS:
            own, zero = scale_and_zero(next_scales, BITS, IS_FLOAT)
        if RUNS > BLOCK_RUNS:
            next_words = tl.load(own_words + ahead * LANES + lanes, ahead * LANES + lanes < ROW, 0)
            if BITS:
                next_scales = tl.load(own_scales + ahead // (GROUP // (RUN * PLANES)), ahead < RUNS, 0)
        if steps is not None:
            own_steps = steps + source * (2 * RUNS) + runs
            step, total = tl.load(own_steps, runs < RUNS, 0.0), tl.load(own_steps + RUNS, runs < RUNS, 0.0)
            sums += own * step * (level_sums(words, inputs + places, runs < RUNS, ROW, BITS) - zero * total)
        elif BITS:
            for index in tl.static_range(PLANES):
                columns = (runs * PLANES + index) * RUN + lanes
                values = tl.load(inputs + columns, columns < INPUTS, 0.0).to(tl.float32)
                products = plane(words.to(tl.int32), index, BITS, IS_FLOAT) * boost(values, index, BITS, IS_FLOAT)
                sums += own * LIFT * tl.sum(products, 2, keep_dims=True)
        else:
            values = tl.load(inputs + places, places < INPUTS, 0.0).to(tl.float32)
            sums += tl.sum(words.to(tl.float32) * values, 2, keep_dims=True)

    y, rows = tl.reshape(tl.sum(sums, 1), [1, BLOCK_COLUMNS]), row + tl.arange(0, 1)
    _store(y, weight_rows, rows, rows >= 0, block, units, bias, residual, out, scale, WIDTH, GATE)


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
def matrix_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    units: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    row_count: tl.tensor,
    scale: tl.tensor,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    COPIES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_FLOAT: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> None:
    """The weights are the left operand, which tensor cores take from registers, and whose side must be the longer."""
    PLANES: tl.constexpr = 16 // BITS if BITS else 1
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
    weight_rows = _weight_rows(matrix, tl.program_id(1), WIDTH, GATE, BLOCK_COLUMNS)
    inputs = x + (rows // COPIES).to(tl.int64)[None, :] * INPUTS

    y = tl.full([BLOCK_COLUMNS, BLOCK_ROWS], 0.0, tl.float32)
    for first in range(0, (WORDS + RUN - 1) // RUN, BLOCK_RUNS):
        own = first * RUN + tl.arange(0, BLOCK_RUNS * RUN)
        words = tl.load(weight + weight_rows[:, None] * WORDS + own[None, :], own[None, :] < WORDS, 0)
        if BITS:
            GROUPS: tl.constexpr = WORDS * PLANES // GROUP
            groups = ((first + tl.arange(0, BLOCK_RUNS)) * (RUN * PLANES) // GROUP)[None, :]
            stored = tl.load(scales + weight_rows[:, None] * GROUPS + groups, groups < GROUPS, 0)
            stored = tl.reshape(tl.broadcast_to(stored[:, :, None], [BLOCK_COLUMNS, BLOCK_RUNS, RUN]), words.shape)
        for index in tl.static_range(PLANES):
            places = (own // RUN * (RUN * PLANES) + index * RUN + own % RUN if BITS else own)[:, None]
            values = tl.load(inputs + places, is_row[None, :] & (places < INPUTS), 0.0)
            tile = restored(words, stored, index, BITS, IS_FLOAT).to(values.dtype) if BITS else words
            y = tl.dot(tile, values, y, input_precision="ieee")
    _store(tl.trans(y), weight_rows, rows, is_row, tl.program_id(1), units, bias, residual, out, scale, WIDTH, GATE)


@triton.jit
def finish_product(
    products: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """What cuBLAS leaves undone: the bias, the scale, the gate and the residual."""
    OUTPUTS: tl.constexpr = WIDTH if GATE is None else 2 * WIDTH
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
        y = _gated(y, up * scale, GATE)
    if residual is not None:
        y += tl.load(residual + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y, inside)


@triton.jit
def restore_rows(
    ids: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    units: tl.tensor,
    out: tl.tensor,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_FLOAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    PLANES: tl.constexpr = 16 // BITS
    token, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, inside, starts = tl.load(ids + token).to(tl.int64), own < WORDS, own // RUN * (RUN * PLANES)
    words = tl.load(weight + row * WORDS + own, inside, 0)
    stored = tl.load(scales + row * (WORDS * PLANES // GROUP) + starts // GROUP, inside, 0)
    for index in tl.static_range(PLANES):
        values = restored(words, stored, index, BITS, IS_FLOAT)
        if units is not None:
            values *= tl.load(units + row)
        tl.store(out + token * (WORDS * PLANES) + starts + index * RUN + own % RUN, values, inside)
