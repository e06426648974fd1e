"""RMS norm, with its weight and a residual, or with a gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.operands import Norm


def rms_norm(x: Tensor, norm: Norm, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    out, block = torch.empty_like(x, dtype=dtype), triton.next_power_of_2(x.shape[1])
    warps = min(max(block // 256, 1), 16)
    _rms_norm[(len(x),)](x, norm.weight, residual, out, norm.eps, WIDTH=x.shape[1], BLOCK=block, num_warps=warps)
    return out


def gate(x: Tensor, gates: Tensor, silu: bool, norm: Norm | None) -> Tensor:
    out, dim = torch.empty_like(x), len(norm.weight) if norm else 1024
    weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    grid = (triton.cdiv(x.numel(), dim),)
    _gate[grid](x, gates, weight, out, eps, x.numel(), SILU=silu, DIM=dim, BLOCK=triton.next_power_of_2(dim))
    return out


@triton.jit(do_not_specialize=["count"])
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    SILU: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes a head or, with no norm, any stretch of values."""
    dims = tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * DIM + dims
    inside = (dims < DIM) & (places < count)
    head, own = tl.load(x + places, inside, 0.0).to(tl.float32), tl.load(gates + places, inside, 0.0).to(tl.float32)
    if weight is not None:
        head *= tl.rsqrt(tl.sum(head * head, 0) / DIM + eps) * tl.load(weight + dims, inside, 0.0)
    tl.store(out + places, head * tl.sigmoid(own) * (own if SILU else 1.0), inside)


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
