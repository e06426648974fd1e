"""Paged attention with an online softmax. One kernel serves prefill, split decode and latent attention.

Its rows are the (token, query head) pairs of one run that share a key head, so they read each key once between them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.cuda.batch import CudaBatch
from treadle.backends.cuda.tiles import ROW_CLASSES, Case, Tile, Tiles
from treadle.backends.operands import Cache, Heads, LatentHeads
from treadle.backends.step import PAGE_SIZE

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_LEAST_TILE = 16  # Of each side of a tensor core's product.
_TILE_BYTES = 16384  # Of queries, of keys and of values. With two stages, that is within every card's shared memory.
_MOST_SPLITS = 32


def attention_case(dim: int, longest_run: int) -> Case:
    return Case("attention", ROW_CLASSES[0 if longest_run == 1 else -1], dim, dim)


def attention_tile(heads: Heads | LatentHeads, longest_run: int, dtype: torch.dtype, tiles: Tiles) -> Tile:
    """A tile that was measured on narrower heads may not fit in shared memory."""
    # An exact float32 product has no tensor cores to run on, and a large one would not fit in registers.
    is_wide, dim = dtype == torch.float32, triton.next_power_of_2(heads.dim if isinstance(heads, Heads) else heads.rank)
    if isinstance(heads, Heads) and not is_wide and (measured := tiles.measured.get(attention_case(dim, longest_run))):
        return measured
    keys = min(max(_TILE_BYTES // (dim * dtype.itemsize), _LEAST_TILE), 32 if is_wide else 64)
    return Tile("attention", _LEAST_TILE if longest_run == 1 or is_wide else keys, keys, stages=1 if is_wide else 2)


def attend(
    batch: CudaBatch, queries: Tensor, cache: Cache[Heads | LatentHeads], processors: int, lse: bool, tiles: Tiles
) -> tuple[Tensor, Tensor | None]:
    """A cached entry is a key and then its value; or a latent, which is both, and then the key's rotary end."""
    heads, (entries,) = cache.spec, cache.tensors
    tokens, runs, group = len(queries), len(batch.run_bounds) - 1, heads.queries // heads.kv
    dim, rotary = (heads.dim, 0) if isinstance(heads, Heads) else (heads.rank, heads.rotary_dim)
    block_dim = max(triton.next_power_of_2(dim), _LEAST_TILE)
    is_decode, tile = batch.longest_run == 1, attention_tile(heads, batch.longest_run, queries.dtype, tiles)
    row_tiles = triton.cdiv(batch.longest_run * group, tile.rows)
    # A small batch would leave most processors idle, so each context is cut into parts.
    splits = min(triton.cdiv(2 * processors, row_tiles * runs * heads.kv), _MOST_SPLITS) if is_decode else 1

    out = queries.new_empty(tokens, heads.queries * dim)
    totals = queries.new_empty(tokens, heads.queries, dtype=torch.float32) if lse else None
    parts, log_totals = None, totals
    if splits > 1:
        parts = queries.new_empty(tokens, heads.queries, splits, dim, dtype=torch.float32)
        log_totals = queries.new_empty(tokens, heads.queries, splits, dtype=torch.float32)
    _attend[(row_tiles, runs, heads.kv * splits)](
        queries,
        entries,
        out if parts is None else parts,
        log_totals,
        batch.run_bounds,
        batch.positions,
        *batch.tables[cache.group],
        float(heads.scale),
        splits,
        KV=heads.kv,
        GROUP=group,
        DIM=dim,
        ROTARY=rotary,
        WIDTH=entries.shape[2],
        WINDOW=heads.window,
        SOFT_CAP=float(heads.soft_cap),
        BLOCK_ROWS=tile.rows,
        BLOCK_KEYS=tile.columns,
        BLOCK_DIM=block_dim,
        BLOCK_ROTARY=max(triton.next_power_of_2(rotary), _LEAST_TILE),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if parts is not None:
        grid = (tokens * heads.queries,)
        _merge[grid](parts, log_totals, out, totals, splits, DIM=dim, BLOCK_SPLITS=_MOST_SPLITS, BLOCK_DIM=block_dim)
    return out, totals


@triton.jit(do_not_specialize=["splits"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    run_bounds: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    page_tables: tl.tensor,
    scale: tl.tensor,
    splits: tl.tensor,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
) -> None:
    # The last rows have the most keys to see, so they start first.
    first_row, run = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_ROWS, tl.program_id(1)
    kv_head, split = tl.program_id(2) % KV, tl.program_id(2) // KV
    first_token = tl.load(run_bounds + run)
    last_row = (tl.load(run_bounds + run + 1) - first_token) * GROUP - 1
    if first_row > last_row:
        return
    # Rows past the run's end repeat its last one, and are not stored.
    is_row = first_row + tl.arange(0, BLOCK_ROWS) <= last_row
    rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), last_row)
    tokens = first_token + rows // GROUP
    heads = (tokens.to(tl.int64) * KV + kv_head) * GROUP + rows % GROUP
    own_positions = tl.load(positions + tokens)
    table = page_tables + tl.load(table_starts + first_token)

    stop = tl.load(positions + first_token + tl.minimum(first_row + BLOCK_ROWS - 1, last_row) // GROUP) + 1
    start = 0
    if WINDOW > 0:
        start = tl.maximum(tl.load(positions + first_token + first_row // GROUP) - (WINDOW - 1), 0)
    share = (stop - start + splits * BLOCK_KEYS - 1) // (splits * BLOCK_KEYS) * BLOCK_KEYS
    start += split * share
    stop = tl.minimum(start + share, stop)

    dims, rotary_dims = tl.arange(0, BLOCK_DIM)[None, :], tl.arange(0, BLOCK_ROTARY)[None, :]
    own_queries = queries + heads[:, None] * (DIM + ROTARY)
    query = tl.load(own_queries + dims, dims < DIM, 0.0)
    if ROTARY > 0:
        query_end = tl.load(own_queries + DIM + rotary_dims, rotary_dims < ROTARY, 0.0)
    # Finite, so that a row that has seen no key yet never takes -inf from -inf.
    peak = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    total = tl.full([BLOCK_ROWS], 0.0, tl.float32)
    mixed = tl.full([BLOCK_ROWS, BLOCK_DIM], 0.0, tl.float32)
    for first_key in range(start, stop, BLOCK_KEYS):
        past = first_key + tl.arange(0, BLOCK_KEYS)
        # A slot past the context may hold a NaN, which a weight of 0 would not cancel, so it is never read.
        written = (past < stop)[:, None]
        pages = tl.load(table + past // _PAGE_SIZE, past < stop, 0)
        entries = cache + (((pages.to(tl.int64) * _PAGE_SIZE + past % _PAGE_SIZE) * KV + kv_head) * WIDTH)[:, None]
        keys = tl.load(entries + dims, written & (dims < DIM), 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if ROTARY > 0:
            key_ends = tl.load(entries + DIM + rotary_dims, written & (rotary_dims < ROTARY), 0.0).to(query.dtype)
            scores = tl.dot(query_end, tl.trans(key_ends), scores, input_precision="ieee")
            values = keys
        else:
            values = tl.load(entries + DIM + dims, written & (dims < DIM), 0.0).to(query.dtype)
        scores *= scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
        ages = own_positions[:, None] - past[None, :]
        seen = ages >= 0
        if WINDOW > 0:
            seen &= ages < WINDOW
        scores = tl.where(seen, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(query.dtype), values, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # An empty part, whose peak keeps it out of the merge.
    places = heads * splits + split
    tl.store(out + places[:, None] * DIM + dims, mixed / total[:, None], is_row[:, None] & (dims < DIM))
    if log_totals is not None:
        tl.store(log_totals + places, peak + tl.log(total), is_row)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)
    is_part = tl.arange(0, BLOCK_SPLITS) < splits
    places = head * splits + tl.arange(0, BLOCK_SPLITS)
    logs = tl.load(log_totals + places, is_part, float("-inf"))
    mixes = tl.load(parts + places[:, None] * DIM + dims[None, :], is_part[:, None] & (dims[None, :] < DIM), 0.0)
    weights = tl.exp(logs - tl.max(logs, 0))
    tl.store(out + head * DIM + dims, tl.sum(mixes * weights[:, None], 0) / tl.sum(weights, 0), dims < DIM)
    if totals is not None:
        tl.store(totals + head, tl.max(logs, 0) + tl.log(tl.sum(weights, 0)))
