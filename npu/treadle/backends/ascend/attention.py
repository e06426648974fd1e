"""RoPE, the cache write and attention, through the fused operators."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.backends.ascend.batch import Decode, Mixed, Requests, calls, lengths_at, places_of
from treadle.backends.ascend.device import torch_npu
from treadle.backends.ascend.operator_limits import MASK_SIZE, sequences_per_call
from treadle.backends.ascend.scopes import torchair
from treadle.backends.operands import Angles, Cache, Heads, LatentHeads, Norm
from treadle.backends.reference import TensorBatch
from treadle.backends.step import PAGE_SIZE, Limits

Pages = Cache[Heads | LatentHeads]

_CAUSAL, _BAND = 3, 4  # Sparse modes. Both line the last query up with the last key.


@dataclass(frozen=True)
class NpuAngles(Angles[Tensor]):
    cos: Tensor
    sin: Tensor
    """Both `[1, tokens, 1, rotary_dim]`."""
    magnitude: float
    """Kept apart, because the operator takes values from -1 to 1."""
    is_fused: bool

    @classmethod
    def of(
        cls, positions: Tensor, frequencies: Tensor, magnitude: float, dtype: torch.dtype, is_fused: bool
    ) -> "NpuAngles":
        angles = positions[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        wide = [torch.cat([half, half], -1).to(dtype)[None, :, None] for half in (cos, sin)]
        return cls(torch.cat([cos, sin], -1) * magnitude, wide[0], wide[1], magnitude, is_fused)

    def turn(self, heads: Tensor) -> Tensor:
        dim = self.cos.shape[-1]
        part = heads[None, ..., :dim]
        if self.is_fused:
            turned: Tensor = torch_npu().npu_rotary_mul(part.contiguous(), self.cos, self.sin)[0]
        else:
            first, second = part.float().chunk(2, -1)
            turned = (part.float() * self.cos + torch.cat([-second, first], -1) * self.sin)[0].to(heads.dtype)
        turned = turned if self.magnitude == 1 else turned * self.magnitude
        return turned if dim == heads.shape[-1] else torch.cat([turned, heads[..., dim:]], -1)


def causal_mask(device: torch.device) -> Tensor:
    """True is hidden."""
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.bool, device=device).triu(1)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    normed: Tensor = torch_npu().npu_rms_norm(x, norm.weight.to(x.dtype), epsilon=norm.eps)[0]
    return normed


def write(
    batch: TensorBatch, qkv: Tensor, angles: NpuAngles, cache: Cache[Heads], norms: tuple[Norm, Norm] | None
) -> Tensor:
    heads = cache.spec
    turning, values = qkv.unflatten(1, (-1, heads.dim)).split([heads.queries + heads.kv, heads.kv], 1)
    if norms:
        queries, keys = turning.split([heads.queries, heads.kv], 1)
        turning = torch.cat([rms_norm(queries, norms[0]), rms_norm(keys, norms[1])], 1)
    queries, keys = angles.turn(turning).split([heads.queries, heads.kv], 1)
    _store(batch, cache, keys, values)
    return torch.flatten(queries, 1)


def write_latent(
    batch: TensorBatch,
    queries: Tensor,
    absorbed: Tensor,
    latents: Tensor,
    angles: NpuAngles,
    cache: Cache[LatentHeads],
    norm: Norm,
) -> Tensor:
    heads = cache.spec
    queries, absorbed = queries.unflatten(1, (heads.queries, -1)), absorbed.unflatten(1, (heads.queries, -1))
    ends = torch.cat([queries[..., -heads.rotary_dim :], latents[:, None, heads.rank :]], 1)
    if heads.interleaved:
        ends = ends.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
    query_ends, key_ends = angles.turn(ends).split([heads.queries, 1], 1)
    _store(batch, cache, rms_norm(latents[:, : heads.rank], norm), key_ends)
    return torch.cat([absorbed, query_ends], 2).flatten(1)


def attend(batch: TensorBatch, queries: Tensor, cache: Pages, mask: Tensor, limits: Limits) -> Tensor:
    """`mask` is the causal one."""
    heads, group, queries = cache.spec, cache.group, queries.unflatten(1, (cache.spec.queries, -1))
    if isinstance(batch, Decode):
        return _read(queries, batch.positions, batch.requests[group], cache, mask).flatten(1)
    assert isinstance(batch, Mixed)
    is_latent = isinstance(heads, LatentHeads)
    attended = queries.new_empty(*queries.shape[:2], cache.tensors[0].shape[1] // heads.kv)
    for rows, requests in batch.once(
        "calls", group, lambda: calls(batch.step, group, heads.window, limits, mask.device, is_latent)
    ):
        attended[rows] = _read(queries[rows], batch.positions[rows], requests, cache, mask)
    if isinstance(heads, Heads):
        prompts = batch.once("prompts", group, lambda: [each for each in batch.contexts(cache) if _count(each[0]) > 1])
        together = sequences_per_call(heads, queries.dtype, max((len(slots) for _, slots in prompts), default=1))
        for first in range(0, len(prompts), together):
            _read_copies(queries, prompts[first : first + together], cache, mask, attended)
    return attended.flatten(1)


def _count(rows: slice) -> int:
    return int(rows.stop - rows.start)


def _store(batch: TensorBatch, cache: Pages, *halves: Tensor) -> None:
    if isinstance(batch, Decode):
        places = batch.places[cache.group]
    else:
        assert isinstance(batch, Mixed)
        places = batch.once("places", cache.group, lambda: places_of(batch.step, cache.group, batch.positions.device))
    for tensor, half in zip(cache.tensors, halves, strict=True):
        torch_npu().npu_scatter_nd_update_(tensor, places, half.flatten(1))


def _read(queries: Tensor, positions: Tensor, requests: Requests, cache: Pages, mask: Tensor) -> Tensor:
    """From the pages in place."""
    heads, (keys, values) = cache.spec, (tensor.unflatten(0, (-1, PAGE_SIZE)) for tensor in cache.tensors)
    options: dict[str, Any] = {"block_table": requests.table, "block_size": PAGE_SIZE, "input_layout": "BSND"}
    options["actual_seq_kvlen"], span = requests.lengths, requests.table.shape[1] * PAGE_SIZE
    if requests.ends is None:
        queries = queries[:, None]
    else:
        options |= {"input_layout": "TND", "actual_seq_qlen": requests.ends, "sparse_mode": _CAUSAL, "atten_mask": mask}
    if 0 < heads.window < span:  # With one query token the operator ignores its band.
        too_old = (
            torch.arange(span, device=positions.device) < lengths_at(positions, heads.window)[:, None] - heads.window
        )
        options["atten_mask"] = too_old[:, None, None]
    if isinstance(heads, LatentHeads):
        options |= {"key_rope": values, "query_rope": queries[..., heads.rank :].contiguous()}
        queries, values = queries[..., : heads.rank], keys
    return _fused(queries, keys, values, heads, options).flatten(0, -3)


def _read_copies(
    queries: Tensor, prompts: list[tuple[slice, Tensor]], cache: Pages, mask: Tensor, attended: Tensor
) -> None:
    """Several tokens for each request. That needs pages of 128, so their contexts are gathered instead."""
    heads, counts = cache.spec, [_count(rows) for rows, _ in prompts]
    slots = torch.cat([slots for _, slots in prompts])
    keys, values = (half[slots].unflatten(1, (heads.kv, -1)) for half in cache.tensors)
    inputs = [torch.cat([queries[rows] for rows, _ in prompts]), keys, values]
    options: dict[str, Any] = {"atten_mask": mask, "sparse_mode": _CAUSAL}
    if heads.window:
        options |= {"sparse_mode": _BAND, "pre_tokens": heads.window - 1, "next_tokens": 0}
    if len(prompts) > 1:
        options["input_layout"], options["actual_seq_qlen"] = "TND", list(itertools.accumulate(counts))
        options["actual_seq_kvlen"] = list(itertools.accumulate(len(slots) for _, slots in prompts))
    else:
        options["input_layout"], inputs = "BSND", [tensor[None] for tensor in inputs]
    result = _fused(inputs[0], inputs[1], inputs[2], heads, options)
    for (rows, _), part in zip(prompts, result.flatten(0, -3).split(counts), strict=True):
        attended[rows] = part


def _fused(
    queries: Tensor, keys: Tensor, values: Tensor, heads: Heads | LatentHeads, options: dict[str, Any]
) -> Tensor:
    # GE has its own form of the operator, which reads the lengths from the device.
    home = torchair().ops if isinstance(options.get("actual_seq_kvlen"), Tensor) else torch_npu()
    attended: Tensor = home.npu_fused_infer_attention_score_v2(
        queries.contiguous(),
        keys,
        values,
        num_query_heads=heads.queries,
        num_key_value_heads=heads.kv,
        softmax_scale=heads.scale,
        **options,
    )[0]
    return attended
