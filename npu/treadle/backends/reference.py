"""The operators in plain torch, on any device: slow, short, and the oracle for the other backends."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backends.interface import (
    Backend,
    Choices,
    Formats,
    Heads,
    LatentHeads,
    Layout,
    Matrix,
    Norm,
    Projection,
    Routing,
    Table,
)
from treadle.quant import int4, int8
from treadle.step import PAGE_SIZE, Limits, Logits, RunStep, Step


@dataclass(frozen=True)
class _Batch:
    token_ids: Tensor
    positions: Tensor
    output_rows: Tensor
    sequences: list[tuple[slice, Tensor]]
    """Each one's rows, and the cache slots of its whole context, which those rows end."""


class ReferenceBackend(Backend):
    def __init__(self, formats: Formats, limits: Limits, device: torch.device) -> None:
        super().__init__(formats, limits)
        self._device = device
        self.description = f"{device.type}, reference backend (plain torch, not tuned for speed)"

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self._device, torch.float32, copy=True)

    def table(self, embeddings: Tensor) -> Tensor:
        return embeddings.to(self._device)

    def matrix(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        parts: dict[str, list[Tensor]] = {}
        tensors = {}
        for projection in itertools.chain.from_iterable(stack):
            weight, own = projection.weight, {} if projection.bias is None else {"bias": projection.bias.float()}
            if isinstance(weight, Tensor) and (layout.exact or not self.formats.int8):
                own["weight"] = weight.to(torch.float32 if layout.exact else self.formats.dtype)
            else:
                if isinstance(weight, Tensor):
                    narrow = self.formats.int4 and not projection.keeps_int8
                    weight = (int4.round_weights if narrow else int8.quantize_weights)(weight.to(self._device))
                own |= {name: tensor for name, tensor in vars(weight).items() if name != "signs"}
                tensors["signs"] = self.vector(weight.signs)
            for name, tensor in own.items():
                parts.setdefault(name, []).append(tensor.to(self._device))
        tensors |= {name: torch.cat(rows).unflatten(0, (layout.count, -1)) for name, rows in parts.items()}
        return Matrix(layout, tensors)

    def cache(self, heads: Heads | LatentHeads) -> Tensor:
        """`[slots, kv_heads, width]`: a key and then its value, or a latent and then its rotary end."""
        shape = (heads.kv, 2 * heads.dim) if isinstance(heads, Heads) else (1, heads.rank + heads.rotary_dim)
        return torch.empty(self.limits.pages * PAGE_SIZE, *shape, dtype=self.formats.cache, device=self._device)

    def prepare(self, forward: Callable[[_Batch], Tensor]) -> RunStep:
        @torch.inference_mode()
        def run(step: Step) -> Logits:
            return forward(self._batch(step)).float().cpu().numpy()

        return run

    def _batch(self, step: Step) -> _Batch:
        def indices(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=self._device)

        page_tables, sequences = indices(step.page_tables), []
        for rows in step.sequence_rows():
            context = torch.arange(step.positions[rows[-1]] + 1, device=self._device)
            slots = page_tables[step.table_starts[rows.start] + context // PAGE_SIZE] * PAGE_SIZE + context % PAGE_SIZE
            sequences.append((slice(rows.start, rows.stop), slots))
        return _Batch(indices(step.token_ids), indices(step.positions), indices(step.output_rows), sequences)

    def embed(self, batch: _Batch, table: Table, scale: float = 1.0) -> Tensor:
        ids = batch.token_ids
        rows: Tensor = (
            _quantized(table)[0, ids].restored(table.layout.inputs) if isinstance(table, Matrix) else table[ids]
        )
        return rows.to(self.formats.dtype) * scale

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._finish(_norm(x, norm), residual)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        y = _multiply(x, matrix, 0)
        return y if matrix.layout.exact else self._finish(y, residual)

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        heads = x.float().unflatten(1, (matrix.layout.count, -1))[..., : matrix.layout.inputs]
        return self._finish(torch.einsum("thi,hoi->tho", heads, matrix.tensors["weight"]).flatten(1))

    def route(self, logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Choices:
        scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(-1)
        groups = (scores if choice_bias is None else scores + choice_bias).unflatten(1, (routing.groups, -1))
        group_merits = groups.topk(min(2, groups.shape[-1])).values.sum(-1)
        closed = torch.ones_like(group_merits).scatter(1, group_merits.topk(routing.kept_groups).indices, 0).bool()
        chosen = groups.masked_fill(closed[..., None], -torch.inf).flatten(1).topk(routing.chosen).indices
        weights = scores.gather(1, chosen)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return Choices(weights * routing.scale, chosen.int())

    def experts(
        self, x: Tensor, choices: Choices, gated: Matrix, down: Matrix, residual: Tensor | None = None
    ) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in choices.experts.unique().tolist():
            tokens, places = torch.where(choices.experts == expert)
            answers = _multiply(_multiply(x[tokens], gated, expert), down, expert)
            total[tokens] += answers * choices.weights[tokens, places, None]
        return self._finish(total, residual)

    def rope_angles(self, batch: _Batch, frequencies: Tensor, magnitude: float) -> Tensor:
        angles = batch.positions[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude

    def attention(
        self,
        batch: _Batch,
        qkv: Tensor,
        angles: Tensor,
        heads: Heads,
        cache: Tensor,
        norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        queries, keys, values = qkv.float().unflatten(-1, (-1, heads.dim)).split([heads.queries, heads.kv, heads.kv], 1)
        if norms:
            queries, keys = _norm(queries, norms[0]), _norm(keys, norms[1])
        entries = torch.cat([_turn(keys, angles), values], dim=-1)
        return self._finish(_attend(batch, _turn(queries, angles), entries, cache, heads, slice(heads.dim, None)))

    def latent_attention(
        self,
        batch: _Batch,
        queries: Tensor,
        absorbed: Tensor,
        latents: Tensor,
        angles: Tensor,
        heads: LatentHeads,
        cache: Tensor,
        norm: Norm,
    ) -> Tensor:
        def turned_end(x: Tensor) -> Tensor:
            end = x[..., -heads.rotary_dim :]
            return _turn(torch.cat([end[..., 0::2], end[..., 1::2]], dim=-1) if heads.interleaved else end, angles)

        queries, absorbed = (x.float().unflatten(1, (heads.queries, -1)) for x in (queries, absorbed))
        queries, latents = torch.cat([absorbed, turned_end(queries)], dim=-1), latents.float()[:, None]
        entries = torch.cat([_norm(latents[..., : heads.rank], norm), turned_end(latents)], dim=-1)
        shared = Heads(heads.queries, 1, heads.rank + heads.rotary_dim, heads.scale)
        return self._finish(_attend(batch, queries, entries, cache, shared, slice(heads.rank)))

    def output_rows(self, batch: _Batch, x: Tensor) -> Tensor:
        return x[batch.output_rows]

    def _finish(self, y: Tensor, residual: Tensor | None = None) -> Tensor:
        return (y if residual is None else y + residual).to(self.formats.dtype)


def _norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)


def _quantized(matrix: Matrix) -> int8.Int8Weight | int4.Int4Weight:
    fields = {name: tensor for name, tensor in matrix.tensors.items() if name != "bias"}
    return int4.Int4Weight(**fields) if "units" in fields else int8.Int8Weight(**fields)


def _multiply(x: Tensor, matrix: Matrix, index: int) -> Tensor:
    tensors, layout = matrix.tensors, matrix.layout
    if "weight" in tensors:
        y = (x.to(tensors["weight"].dtype) @ tensors["weight"][index].T).float()
    else:
        y = int8.multiply(x, _quantized(matrix)[index])
    y = (y + tensors["bias"][index] if "bias" in tensors else y) * layout.scale
    if not layout.gate:
        return y
    gate, up = y.chunk(2, dim=-1)
    return (functional.silu(gate) if layout.gate == "silu" else functional.gelu(gate, approximate="tanh")) * up


def _turn(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _attend(batch: _Batch, queries: Tensor, entries: Tensor, cache: Tensor, heads: Heads, value: slice) -> Tensor:
    """Caches `entries`, each of which starts with its key and holds its value at `value`."""
    largest = torch.finfo(cache.dtype).max
    attended = []
    for rows, slots in batch.sequences:
        cache[slots[batch.positions[rows]]] = entries[rows].clamp(-largest, largest).to(cache.dtype)
        past, grouped = cache[slots].float(), queries[rows].unflatten(1, (heads.kv, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, past[..., : heads.dim]) * heads.scale
        if heads.soft_cap:
            scores = heads.soft_cap * (scores / heads.soft_cap).tanh()
        age = batch.positions[rows, None] - torch.arange(len(slots), device=slots.device)
        weights = scores.masked_fill((age < 0) | (age >= (heads.window or len(slots))), -torch.inf).softmax(-1)
        attended.append(torch.einsum("hgqk,khd->qhgd", weights, past[..., value]))
    return torch.cat(attended).flatten(1)
