"""RoPE, the cache write and attention, through the fused operators."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.backends.ascend.batch import Decode, Mixed, Paged
from treadle.backends.ascend.device import resident, torch_npu
from treadle.backends.ascend.operator_limits import MASK_SIZE, MOST_REQUESTS, packs_sequences
from treadle.backends.ascend.scopes import torchair
from treadle.backends.interface import Heads, LatentHeads, Norm
from treadle.step import PAGE_SIZE

_CAUSAL, _BAND = 3, 4  # Sparse modes. Both line the last query up with the last key.


@dataclass(frozen=True)
class Angles:
    cos: Tensor
    sin: Tensor
    """Both `[1, tokens, 1, rotary_dim]`."""
    magnitude: float
    """Kept apart, because the operator takes values from -1 to 1."""
    plain: Tensor
    """For the reference backend."""

    @classmethod
    def of(cls, positions: Tensor, frequencies: Tensor, magnitude: float, dtype: torch.dtype) -> "Angles":
        angles = positions[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        wide = [torch.cat([half, half], -1).to(dtype)[None, :, None] for half in (cos, sin)]
        return cls(wide[0], wide[1], magnitude, torch.cat([cos, sin], -1) * magnitude)

    def turn(self, heads: Tensor) -> Tensor:
        turned: Tensor = torch_npu().npu_rotary_mul(heads[None].contiguous(), self.cos, self.sin)[0]
        return turned if self.magnitude == 1 else turned * self.magnitude


@dataclass(frozen=True)
class Pages:
    """One layer's cache, as two `[slots, width]`: keys and values, or latents and their rotary ends."""

    first: Tensor
    second: Tensor
    mask: Tensor
    """The causal one, which all layers share."""

    @classmethod
    def make(cls, heads: Heads | LatentHeads, pages: int, dtype: torch.dtype, mask: Tensor) -> "Pages":
        widths = [heads.kv * heads.dim] * 2 if isinstance(heads, Heads) else [heads.rank, heads.rotary_dim]
        first, second = (torch.zeros(pages * PAGE_SIZE, width, dtype=dtype, device=mask.device) for width in widths)
        return cls(resident(first), resident(second), mask)

    def write(self, slots: Tensor, first: Tensor, second: Tensor) -> None:
        torch_npu().npu_scatter_nd_update_(self.first, slots, first.flatten(1))
        torch_npu().npu_scatter_nd_update_(self.second, slots, second.flatten(1))

    def blocks(self) -> tuple[Tensor, Tensor]:
        return self.first.unflatten(0, (-1, PAGE_SIZE)), self.second.unflatten(0, (-1, PAGE_SIZE))


def causal_mask(device: torch.device) -> Tensor:
    """True is hidden."""
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.bool, device=device).triu(1)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    normed: Tensor = torch_npu().npu_rms_norm(x, norm.weight.to(x.dtype), epsilon=norm.eps)[0]
    return normed


def grouped_query(
    batch: Decode | Mixed, qkv: Tensor, angles: Angles, heads: Heads, cache: Pages, norms: tuple[Norm, Norm] | None
) -> Tensor:
    turning, values = qkv.unflatten(1, (-1, heads.dim)).split([heads.queries + heads.kv, heads.kv], 1)
    if norms:
        queries, keys = turning.split([heads.queries, heads.kv], 1)
        turning = torch.cat([rms_norm(queries, norms[0]), rms_norm(keys, norms[1])], 1)
    queries, keys = angles.turn(turning).split([heads.queries, heads.kv], 1)
    cache.write(batch.slots, keys, values)
    if isinstance(batch, Decode):
        return _read_pages(queries, batch.positions, batch.paged, heads, cache).flatten(1)
    attended: Tensor = queries.new_empty(queries.shape)
    for rows, paged in batch.singles:
        attended[rows] = _read_pages(queries[rows], batch.positions[rows], paged, heads, cache)
    prompts, together = batch.prompts(heads.window), MOST_REQUESTS if packs_sequences(heads, qkv.dtype) else 1
    for first in range(0, len(prompts), together):
        _read_copies(queries, prompts[first : first + together], heads, cache, attended)
    return attended.flatten(1)


def latent(
    batch: Decode | Mixed,
    queries: Tensor,
    absorbed: Tensor,
    latents: Tensor,
    angles: Angles,
    heads: LatentHeads,
    cache: Pages,
    norm: Norm,
) -> Tensor:
    queries, absorbed = queries.unflatten(1, (heads.queries, -1)), absorbed.unflatten(1, (heads.queries, -1))
    ends = torch.cat([queries[..., -heads.rotary_dim :], latents[:, None, heads.rank :]], 1)
    if heads.interleaved:
        ends = ends.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
    query_ends, key_ends = angles.turn(ends).split([heads.queries, 1], 1)
    cache.write(batch.slots, rms_norm(latents[:, : heads.rank], norm), key_ends)
    if isinstance(batch, Decode):
        return _read_latents(absorbed, query_ends, batch.paged, heads, cache).flatten(1)
    mixed = [_read_latents(absorbed[rows], query_ends[rows], paged, heads, cache) for rows, paged in batch.pieces]
    return torch.cat(mixed).flatten(1)


def _read_pages(queries: Tensor, positions: Tensor, paged: Paged, heads: Heads, cache: Pages) -> Tensor:
    """One token for each request."""
    mask, span = None, paged.table.shape[1] * PAGE_SIZE
    if 0 < heads.window < span:  # With one query token the operator ignores its band.
        too_old = torch.arange(span, device=positions.device) <= positions[:, None] - heads.window
        mask = too_old[:, None, None]
    keys, values = cache.blocks()
    options = _paging(paged) | {"input_layout": "BSND", "atten_mask": mask}
    return _fused(queries[:, None], keys, values, heads.queries, heads.kv, heads.scale, options)[:, 0]


def _read_latents(absorbed: Tensor, ends: Tensor, paged: Paged, heads: LatentHeads, cache: Pages) -> Tensor:
    latents, key_ends = cache.blocks()
    options = _paging(paged) | {"key_rope": key_ends}
    if paged.ends is None:
        options |= {"input_layout": "BSND", "query_rope": ends[:, None].contiguous()}
        return _fused(absorbed[:, None], latents, latents, heads.queries, 1, heads.scale, options)[:, 0]
    options |= {"input_layout": "TND", "query_rope": ends.contiguous(), "actual_seq_qlen": paged.ends}
    options |= {"sparse_mode": _CAUSAL, "atten_mask": cache.mask}
    return _fused(absorbed, latents, latents, heads.queries, 1, heads.scale, options)


def _read_copies(
    queries: Tensor, prompts: list[tuple[slice, Tensor]], heads: Heads, cache: Pages, attended: Tensor
) -> None:
    """Several tokens for each request. That needs pages of 128, so their contexts are gathered instead."""
    slots, counts = torch.cat([slots for _, slots in prompts]), [rows.stop - rows.start for rows, _ in prompts]
    keys, values = (half[slots].unflatten(1, (heads.kv, heads.dim)) for half in (cache.first, cache.second))
    inputs = [torch.cat([queries[rows] for rows, _ in prompts]), keys, values]
    options: dict[str, Any] = {"atten_mask": cache.mask, "sparse_mode": _CAUSAL}
    if heads.window:
        options |= {"sparse_mode": _BAND, "pre_tokens": heads.window - 1, "next_tokens": 0}
    if len(prompts) > 1:
        options["input_layout"], options["actual_seq_qlen"] = "TND", list(itertools.accumulate(counts))
        options["actual_seq_kvlen"] = list(itertools.accumulate(len(slots) for _, slots in prompts))
    else:
        options["input_layout"], inputs = "BSND", [tensor[None] for tensor in inputs]
    result = _fused(inputs[0], inputs[1], inputs[2], heads.queries, heads.kv, heads.scale, options)
    for (rows, _), part in zip(prompts, result.flatten(0, -3).split(counts), strict=True):
        attended[rows] = part


def _paging(paged: Paged) -> dict[str, Any]:
    return {"block_table": paged.table, "block_size": PAGE_SIZE, "actual_seq_kvlen": paged.lengths}


def _fused(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_heads: int,
    kv_heads: int,
    scale: float,
    options: dict[str, Any],
) -> Tensor:
    # GE has its own form of the operator, which reads the lengths from the device.
    home = torchair().ops if isinstance(options.get("actual_seq_kvlen"), Tensor) else torch_npu()
    attended: Tensor = home.npu_fused_infer_attention_score_v2(
        queries.contiguous(),
        keys,
        values,
        num_query_heads=query_heads,
        num_key_value_heads=kv_heads,
        softmax_scale=scale,
        **options,
    )[0]
    return attended
