"""What goes value by value and that no product applies by itself: gpt-oss's sinks and clamped gates, among others."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.cuda.products import gelu_tanh
from treadle.backends.operands import Activation

_BLOCK = tl.constexpr(1024)


def gate_heads(x: Tensor, gates: Tensor, bias: Tensor | None) -> Tensor:
    """With attention's log-sum-exp as the gates, and minus the sinks as the bias, it gives the sinks their share."""
    out, width = torch.empty_like(x), x.shape[1]
    _gate_heads[len(x), triton.cdiv(width, _BLOCK.value)](x, gates, bias, out, width, gates.shape[1])
    return out


def activate(x: Tensor, activation: Activation) -> Tensor:
    width = activation.width(x.shape[1])
    out, numbers = x.new_empty(len(x), width), (float(activation.limit), float(activation.alpha))
    _activate[len(x), triton.cdiv(width, _BLOCK.value)](x, out, *numbers, x.shape[1], width, activation.kind)
    return out


@triton.jit
def _gate_heads(
    x: tl.tensor, gates: tl.tensor, bias: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, HEADS: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    inside, heads = columns < WIDTH, columns // (WIDTH // HEADS)
    own = tl.load(gates + row * HEADS + heads, inside, 0.0).to(tl.float32)
    if bias is not None:
        own += tl.load(bias + heads, inside, 0.0)
    values = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values * tl.sigmoid(own), inside)


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """A NaN passes through every clamp."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    inside = columns < WIDTH
    y = tl.load(x + row * INPUTS + columns, inside, 0.0).to(tl.float32)
    if KIND == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    elif KIND == "gelu_erf":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        y = gelu_tanh(y)
    else:
        values = tl.load(x + row * INPUTS + WIDTH + columns, inside, 0.0).to(tl.float32)
        values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
        if KIND == "swiglu_clamped_after":
            y *= tl.sigmoid(y)
            y = tl.where(y > limit, limit, y) * values
        else:
            y = tl.where(y > limit, limit, y)
            y *= tl.sigmoid(alpha * y) * (values + 1 if KIND == "swiglu_oai" else values)
    tl.store(out + row * WIDTH + columns, y, inside)
