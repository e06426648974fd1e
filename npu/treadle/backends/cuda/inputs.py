"""What quantised weights need of their inputs, in one launch: an order, a rotation, and perhaps integers.

A GPU multiplies two 16-bit integers by two bytes in one instruction, with a third of the work that floats would take.
So a row that meets levels with no tensor core is rounded to int16, with a *step* for each run of `codes.py`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.cuda.codes import RUN
from treadle.backends.operands import Matrix
from treadle.weights.formats import int8

_GROUP, _GROUPS_AT_ONCE = tl.constexpr(int8.GROUP), tl.constexpr(16)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def as_floats(x: Tensor, matrix: Matrix) -> Tensor:
    if matrix.tensors.keys().isdisjoint(("order", "rotation")):
        return x
    width = x.shape[1] + -x.shape[1] % int8.GROUP * ("rotation" in matrix.tensors)
    return _launch(x, matrix, x.new_empty(len(x), width), None, 1)


def as_integers(x: Tensor, matrix: Matrix, planes: int) -> tuple[Tensor, Tensor]:
    """Pairs of int16, as int32 `[rows, planes, runs, 4]`; and each run's step and sum, as `[rows, 2, runs]`."""
    words = matrix.tensors["weight"].shape[2]
    steps = x.new_empty(len(x), 2, words // RUN.value, dtype=torch.float32)
    out = _launch(x, matrix, x.new_empty(len(x), words * planes, dtype=torch.int16), steps, planes)
    return out.view(torch.int32), steps


def _launch(x: Tensor, matrix: Matrix, out: Tensor, steps: Tensor | None, planes: int) -> Tensor:
    count, (order, rotation) = len(x) * int8.groups_in(out.shape[1]), map(matrix.tensors.get, ("order", "rotation"))
    _prepare[(triton.cdiv(count, _GROUPS_AT_ONCE.value),)](
        x, order, rotation, out, steps, count, x.shape[1], out.shape[1], planes
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _prepare(
    x: tl.tensor,
    order: tl.tensor,
    rotation: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
) -> None:
    """A program takes some of all the rows' `count` groups. Zeros fill a row's last."""
    GROUPS: tl.constexpr = (WIDTH + _GROUP - 1) // _GROUP
    groups, within = (tl.program_id(0) * _GROUPS_AT_ONCE + tl.arange(0, _GROUPS_AT_ONCE))[:, None], tl.arange(0, _GROUP)
    rows, columns = (groups // GROUPS).to(tl.int64), groups % GROUPS * _GROUP + within[None, :]
    sources = columns if order is None else tl.load(order + columns, columns < INPUTS, 0)
    values = tl.load(x + rows * INPUTS + sources, (groups < count) & (columns < INPUTS), 0.0)
    if rotation is not None:
        turn = tl.load(rotation + within[:, None] * _GROUP + within[None, :])
        values = tl.dot(values, turn, input_precision="ieee")
    if steps is None:
        tl.store(out + rows * WIDTH + columns, values, (groups < count) & (columns < WIDTH))
    else:
        SIZE: tl.constexpr = RUN * PLANES
        by_run = tl.reshape(values.to(tl.float32), [_GROUPS_AT_ONCE, _GROUP // SIZE, SIZE])
        step, total = tl.maximum(tl.max(tl.abs(by_run), 2), 1e-30) / 32767, tl.sum(by_run, 2)
        rounded = tl.floor(by_run * (1 / step)[:, :, None] + 0.5)
        runs = groups % GROUPS * (_GROUP // SIZE) + tl.arange(0, _GROUP // SIZE)[None, :]
        is_run, own_steps = (groups < count) & (runs < WIDTH // SIZE), steps + rows * (2 * WIDTH // SIZE) + runs
        tl.store(own_steps, tl.where(total == total, step, total), is_run)  # No integer can carry a NaN.
        tl.store(own_steps + WIDTH // SIZE, tl.sum(rounded, 2), is_run)
        # Where `level_sums` looks. The two bytes of a word meet inputs that lie half a run apart.
        own = tl.arange(0, SIZE)[None, None, :]
        places = (own % (SIZE // 2) // RUN * 2 + own % 2) * (WIDTH // PLANES) + own % RUN // 2 * 2 + own // (SIZE // 2)
        tl.store(out + (rows * WIDTH + runs * RUN)[:, :, None] + places, rounded.to(tl.int16), is_run[:, :, None])


@triton.jit
def level_sums(
    words: tl.tensor, pairs: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Each run's levels times its integers. `words` is int32 `[rows, runs, 4]`, and `pairs` points at their first."""
    sums = tl.full(words.shape, 0, tl.int32)
    for nibble in tl.static_range(8 // BITS):
        levels = words if BITS == 8 else (words >> (4 * nibble)) & 0x0F0F0F0F
        for half in tl.static_range(2):
            inputs = tl.load(pairs + (2 * nibble + half) * STRIDE, mask, 0)
            if _IS_INTERPRETED:  # The interpreter runs no assembly.
                own = levels >> (16 * half)
                sums += ((inputs << 16) >> 16) * (own & 255) + (inputs >> 16) * ((own >> 8) & 255)
            else:
                sums = tl.inline_asm_elementwise(
                    "dp2a.hi.s32.u32 $0, $1, $2, $3;" if half else "dp2a.lo.s32.u32 $0, $1, $2, $3;",
                    "=r,r,r,r",
                    [inputs, levels, sums],
                    dtype=tl.int32,
                    is_pure=True,
                    pack=1,
                )
    return tl.sum(sums, 2, keep_dims=True)
