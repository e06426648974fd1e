"""Layers whose state has a fixed size. A program keeps a part of one sequence's state in registers, token by token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.cuda.batch import CudaBatch
from treadle.backends.operands import Cache, Decay, SlotSpec

_CHANNELS, _STATE_VALUES = 256, 1024  # In one program.


def convolve(
    batch: CudaBatch, x: Tensor, weight: Tensor, cache: Cache[SlotSpec], bias: Tensor | None, silu: bool
) -> Tensor:
    out, (taps, channels) = torch.empty_like(x), weight.shape
    _convolve[(len(batch.bounds) - 1, triton.cdiv(channels, _CHANNELS))](
        batch.bounds,
        *batch.tables[cache.group],
        x,
        weight,
        bias,
        cache.tensors[0],
        out,
        SILU=silu,
        TAPS=taps,
        CHANNELS=channels,
        BLOCK_TAPS=triton.next_power_of_2(taps),
        BLOCK=_CHANNELS,
        num_warps=2,
    )
    return out


def delta_rule(batch: CudaBatch, qkv: Tensor, gates: Tensor, decay: Decay, cache: Cache[SlotSpec]) -> Tensor:
    heads, value_dim, key_dim = cache.spec.shape
    out, block_keys = qkv.new_empty(len(qkv), heads * value_dim), triton.next_power_of_2(key_dim)
    block_values = min(max(_STATE_VALUES // block_keys, 1), triton.next_power_of_2(value_dim))
    _delta_rule[(len(batch.bounds) - 1, heads, triton.cdiv(value_dim, block_values))](
        batch.bounds,
        *batch.tables[cache.group],
        qkv,
        gates,
        decay.rate,
        decay.bias,
        cache.tensors[0],
        out,
        KEY_HEADS=(qkv.shape[1] - heads * value_dim) // (2 * key_dim),
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_KEYS=block_keys,
        BLOCK_VALUES=block_values,
        num_warps=1,
    )
    return out


@triton.jit
def _convolve(
    bounds: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    states: tl.tensor,
    out: tl.tensor,
    SILU: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Row `r` of the window holds the input whose place in the chunk is `r`, modulo TAPS, counting the history."""
    begin, end = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1)
    if begin == end:
        return
    table, rows = tables + tl.load(table_starts + begin), tl.arange(0, BLOCK_TAPS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_channel, source = channels < CHANNELS, tl.load(table).to(tl.int64)
    inside = (rows < TAPS) & is_channel[None, :]
    stored = states + (source * (TAPS - 1) + rows) * CHANNELS + channels[None, :]
    window = tl.load(stored, inside & (rows < TAPS - 1) & (source >= 0), 0.0)
    tl.debug_barrier()  # A target may be the source, whose rows other threads have then read.
    for token in range(begin, end):
        taps, places = (rows + TAPS - (token - begin) % TAPS) % TAPS, tl.cast(token, tl.int64) * CHANNELS + channels
        newest = tl.load(x + places, is_channel, 0.0).to(tl.float32)
        window = tl.where(inside & (taps == TAPS - 1), newest[None, :], window)
        total = tl.sum(window * tl.load(weight + taps * CHANNELS + channels[None, :], inside, 0.0), 0)
        if bias is not None:
            total += tl.load(bias + channels, is_channel, 0.0)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + places, total, is_channel)
        target = tl.load(table + 1 + token - begin).to(tl.int64)
        kept = states + (target * (TAPS - 1) + taps - 1) * CHANNELS + channels[None, :]
        tl.store(kept, window, inside & (taps > 0) & (target >= 0))


@triton.jit
def _delta_rule(
    bounds: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    SLOT: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    begin, end, head = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1), tl.program_id(1)
    if begin == end:
        return
    table, dims = tables + tl.load(table_starts + begin), tl.arange(0, BLOCK_KEYS)
    rows = tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    is_dim, is_row, source = dims < KEY_DIM, rows < VALUE_DIM, tl.load(table).to(tl.int64)
    inside, own = (
        is_row[:, None] & is_dim[None, :],
        states + (head * VALUE_DIM + rows)[:, None] * KEY_DIM + dims[None, :],
    )
    state = tl.load(own + source * SLOT, inside & (source >= 0), 0.0)
    rate, bias, shared = tl.load(rates + head), tl.load(biases + head), head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    for index in range(begin, end):
        token = tl.cast(index, tl.int64)
        inputs = qkv + token * (2 * KEYS + HEADS * VALUE_DIM)
        query = tl.load(inputs + shared, is_dim, 0.0).to(tl.float32)
        key = tl.load(inputs + KEYS + shared, is_dim, 0.0).to(tl.float32)
        value = tl.load(inputs + 2 * KEYS + head * VALUE_DIM + rows, is_row, 0.0).to(tl.float32)
        query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        strength = tl.sigmoid(tl.load(gates + token * 2 * HEADS + head))
        raw = tl.load(gates + (token * 2 + 1) * HEADS + head) + bias
        # In float32, log(1 + x) has few good digits of a small x, and a slow decay is the one that lasts.
        small = tl.exp(-tl.abs(raw))
        softplus = tl.maximum(raw, 0.0) + tl.where(
            small < 1e-2, small * (1 - small / 2 + small * small / 3), tl.log(1 + small)
        )
        state *= tl.exp(rate * softplus)
        state += (strength * (value - tl.sum(state * key[None, :], 1)))[:, None] * key[None, :]
        tl.store(out + (token * HEADS + head) * VALUE_DIM + rows, tl.sum(state * query[None, :], 1), is_row)
        target = tl.load(table + 1 + index - begin).to(tl.int64)
        tl.store(own + target * SLOT, state, inside & (target >= 0))
