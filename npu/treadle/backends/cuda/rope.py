"""What comes before attention, in one launch: the heads' norms, RoPE, and the write to the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.cuda.batch import CudaBatch
from treadle.backends.operands import Cache, Heads, LatentHeads, Norm
from treadle.backends.step import PAGE_SIZE

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_HEADS_AT_ONCE = 16


def angles_of(positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
    """Float32 `[tokens, dim]`: the cosines, then the sines."""
    pairs = len(frequencies)
    out = frequencies.new_empty(len(positions), 2 * pairs)
    block = triton.next_power_of_2(pairs)
    _angles[(len(positions),)](positions, frequencies, out, float(magnitude), PAIRS=pairs, BLOCK=block, num_warps=1)
    return out


def turn_and_cache(
    batch: CudaBatch, qkv: Tensor, angles: Tensor, cache: Cache[Heads], norms: tuple[Norm, Norm] | None
) -> Tensor:
    heads, (entries,) = cache.spec, cache.tensors
    queries = qkv.new_empty(len(qkv), heads.queries * heads.dim)
    _turn_and_cache[(len(qkv), triton.cdiv(heads.queries + heads.kv, _HEADS_AT_ONCE))](
        qkv,
        angles,
        queries,
        entries,
        batch.positions,
        *batch.tables[cache.group],
        *((norms[0].weight, norms[1].weight, norms[0].eps, norms[1].eps) if norms else (None, None, 0.0, 0.0)),
        QUERIES=heads.queries,
        KV=heads.kv,
        DIM=heads.dim,
        PAIRS=angles.shape[1] // 2,
        LARGEST=torch.finfo(entries.dtype).max,
        BLOCK_HEADS=_HEADS_AT_ONCE,
        BLOCK_DIM=triton.next_power_of_2(heads.dim),
    )
    return queries


def turn_and_cache_latents(
    batch: CudaBatch, queries: Tensor, latents: Tensor, angles: Tensor, cache: Cache[LatentHeads], norm: Norm
) -> Tensor:
    """Caches the latents, and returns the turned end of each query."""
    heads, (entries,) = cache.spec, cache.tensors
    ends = queries.new_empty(len(queries), heads.queries, heads.rotary_dim)
    _turn_and_cache_latents[(len(queries), triton.cdiv(heads.queries, _HEADS_AT_ONCE))](
        queries,
        latents,
        angles,
        ends,
        entries,
        batch.positions,
        *batch.tables[cache.group],
        norm.weight,
        norm.eps,
        QUERIES=heads.queries,
        QUERY_DIM=queries.shape[1] // heads.queries,
        RANK=heads.rank,
        PAIRS=heads.rotary_dim // 2,
        INTERLEAVED=heads.interleaved,
        LARGEST=torch.finfo(entries.dtype).max,
        BLOCK_HEADS=_HEADS_AT_ONCE,
        BLOCK_RANK=triton.next_power_of_2(heads.rank),
        BLOCK_PAIRS=triton.next_power_of_2(heads.rotary_dim // 2),
    )
    return ends


@triton.jit
def _angles(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    magnitude: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, pairs = tl.program_id(0), tl.arange(0, BLOCK)
    inside = pairs < PAIRS
    angles = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + pairs, inside, 0.0)
    cosines = out + token * 2 * PAIRS + pairs
    tl.store(cosines, tl.cos(angles) * magnitude, inside)
    tl.store(cosines + PAIRS, tl.sin(angles) * magnitude, inside)


@triton.jit
def _slot(token: tl.tensor, positions: tl.tensor, table_starts: tl.tensor, page_tables: tl.tensor) -> tl.tensor:
    position = tl.load(positions + token)
    page = tl.load(page_tables + tl.load(table_starts + token) + position // _PAGE_SIZE)
    return page.to(tl.int64) * _PAGE_SIZE + position % _PAGE_SIZE


@triton.jit
def _store_saturated(places: tl.tensor, values: tl.tensor, mask: tl.tensor, LARGEST: tl.constexpr) -> None:
    """A NaN stays one, which `tl.minimum` would not see to."""
    tl.store(places, tl.where(values > LARGEST, LARGEST, tl.where(values < -LARGEST, -LARGEST, values)), mask)


@triton.jit
def _turn_and_cache(
    qkv: tl.tensor,
    angles: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    page_tables: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    query_eps: tl.tensor,
    key_eps: tl.tensor,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program takes some of one token's heads, counting the queries and then the keys."""
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    is_dim, turns = dims < DIM, dims < 2 * PAIRS
    inside, partners = (heads < QUERIES + KV) & is_dim, (dims + PAIRS) % (2 * PAIRS)
    is_query, is_key = inside & (heads < QUERIES), inside & (heads >= QUERIES)

    source = qkv + (token * (QUERIES + 2 * KV) + heads) * DIM
    own = tl.load(source + dims, inside, 0.0).to(tl.float32)
    other = tl.load(source + partners, inside & turns, 0.0).to(tl.float32)
    if query_gains is not None:
        shrink = tl.rsqrt(tl.sum(own * own, 1)[:, None] / DIM + tl.where(heads < QUERIES, query_eps, key_eps))
        own *= shrink * tl.where(is_query, tl.load(query_gains + dims, is_dim), tl.load(key_gains + dims, is_dim))
        other *= shrink * tl.where(is_query, tl.load(query_gains + partners), tl.load(key_gains + partners))
    cosines = angles + token * 2 * PAIRS + dims % PAIRS
    cos, sin = tl.load(cosines, turns, 1.0), tl.load(cosines + PAIRS, turns, 0.0)
    turned = own * cos + other * tl.where(dims < PAIRS, -sin, sin)

    tl.store(queries + (token * QUERIES + heads) * DIM + dims, turned, is_query)
    key = cache + (_slot(token, positions, table_starts, page_tables) * KV + heads - QUERIES) * (2 * DIM) + dims
    _store_saturated(key, turned, is_key, LARGEST)
    _store_saturated(key + DIM, tl.load(source + KV * DIM + dims, is_key, 0.0).to(tl.float32), is_key, LARGEST)


@triton.jit
def _turned(
    ends: tl.tensor,
    angles: tl.tensor,
    pairs: tl.tensor,
    mask: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:
        first, second = tl.load(ends + 2 * pairs, mask, 0.0), tl.load(ends + 2 * pairs + 1, mask, 0.0)
    else:
        first, second = tl.load(ends + pairs, mask, 0.0), tl.load(ends + PAIRS + pairs, mask, 0.0)
    cos, sin = tl.load(angles + pairs, pairs < PAIRS, 0.0), tl.load(angles + PAIRS + pairs, pairs < PAIRS, 0.0)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _turn_and_cache_latents(
    queries: tl.tensor,
    latents: tl.tensor,
    angles: tl.tensor,
    ends: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    page_tables: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    QUERIES: tl.constexpr,
    QUERY_DIM: tl.constexpr,
    RANK: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """A program takes some of one token's queries. The first also takes its latent."""
    ROTARY: tl.constexpr = 2 * PAIRS
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_PAIRS)
    own_angles = angles + token * ROTARY
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    inside = (heads < QUERIES) & (pairs[None, :] < PAIRS)
    sources = queries + (token * QUERIES + heads + 1) * QUERY_DIM - ROTARY
    first, second = _turned(sources, own_angles, pairs[None, :], inside, PAIRS, INTERLEAVED)
    end = ends + (token * QUERIES + heads) * ROTARY + pairs[None, :]
    tl.store(end, first, inside)
    tl.store(end + PAIRS, second, inside)

    if tl.program_id(1) == 0:
        source = latents + token * (RANK + ROTARY)
        entry = cache + _slot(token, positions, table_starts, page_tables) * (RANK + ROTARY)
        columns = tl.arange(0, BLOCK_RANK)
        latent = tl.load(source + columns, columns < RANK, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent, 0) / RANK + eps) * tl.load(gains + columns, columns < RANK, 0.0)
        _store_saturated(entry + columns, latent, columns < RANK, LARGEST)
        key_first, key_second = _turned(source + RANK, own_angles, pairs, pairs < PAIRS, PAIRS, INTERLEAVED)
        _store_saturated(entry + RANK + pairs, key_first, pairs < PAIRS, LARGEST)
        _store_saturated(entry + RANK + PAIRS + pairs, key_second, pairs < PAIRS, LARGEST)
