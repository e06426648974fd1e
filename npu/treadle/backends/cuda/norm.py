"""RMS norm, with its weight and a residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.interface import Norm


def rms_norm(x: Tensor, norm: Norm, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    out, block = torch.empty_like(x, dtype=dtype), triton.next_power_of_2(x.shape[1])
    warps = min(max(block // 256, 1), 16)
    _rms_norm[(len(x),)](x, norm.weight, residual, out, norm.eps, WIDTH=x.shape[1], BLOCK=block, num_warps=warps)
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, inside, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * gains
    if residual is not None:
        row += tl.load(residual + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, row, inside)
