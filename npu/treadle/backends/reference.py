"""The operators in plain torch, on any device: slow, short, and the oracle for the other backends."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backends import defaults
from treadle.backends.interface import Backend, RowsFunction, Setup
from treadle.backends.operands import (
    Activation,
    Angles,
    Batch,
    Cache,
    Choices,
    Heads,
    LatentHeads,
    Layout,
    Matrix,
    Norm,
    OwnCacheSpec,
    Projection,
    Routing,
    RowsSpec,
    SlotSpec,
    Table,
)
from treadle.backends.step import PAGE_SIZE, Result, RunStep, Step
from treadle.weights.formats import Rotated


@dataclass
class TensorBatch(Batch):
    token_ids: Tensor
    positions: Tensor
    output_rows: Tensor | None
    """None is every row."""

    @classmethod
    def of(cls, step: Step, device: torch.device) -> Self:
        columns = step.token_ids, step.positions, step.output_rows
        return cls(step, *(torch.tensor(column, dtype=torch.long, device=device) for column in columns))

    def view(self, derive: Callable[[Step], Step]) -> Batch:
        views = vars(self).setdefault("views", {})  # Every layer asks.
        if derive not in views:
            views[derive] = self._holding(derive(self.step))
        view: Batch = views[derive]
        return view

    def _holding(self, step: Step) -> "TensorBatch":
        return TensorBatch.of(step, self.positions.device)

    def contexts(self, cache: Cache[Heads | LatentHeads]) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's rows, and the places in the cache of all that they see, which they themselves end."""
        window, device = cache.spec.window, self.positions.device
        for rows, chunk in self.step.by_chunk():
            first = max(chunk.start + 1 - window, 0) if window else 0
            seen = torch.arange(first, chunk.start + len(chunk.token_ids), device=device)
            pages = torch.tensor(chunk.tables[cache.group], device=device)
            yield rows, pages[seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE


class ReferenceBackend(Backend[Tensor, TensorBatch]):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.description = f"{self.device.type}, reference backend (plain torch, not tuned for speed)"

    def matrix(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        parts: dict[str, list[Tensor]] = {}
        tensors = {}
        for projection in itertools.chain.from_iterable(stack):
            weight, own = projection.weight, {} if projection.bias is None else {"bias": projection.bias.float()}
            if isinstance(weight, Tensor) and layout.format:
                assert issubclass(layout.format, Rotated)
                weight = layout.format.quantize(weight.to(self.device))
            if isinstance(weight, Tensor):
                own["weight"] = weight.to(torch.float32 if layout.exact else self.dtype)
            else:
                own |= vars(weight)
                tensors["signs"] = self.vector(own.pop("signs"))
            for name, tensor in own.items():
                parts.setdefault(name, []).append(tensor.to(self.device))
        tensors |= {name: torch.cat(rows).unflatten(0, (layout.count, -1)) for name, rows in parts.items()}
        return Matrix(layout, tensors)

    def _blocks(self, spec: OwnCacheSpec, count: int) -> tuple[Tensor, ...]:
        """Pages are two `[places, width]`: keys and values, or latents and their rotary ends."""
        if isinstance(spec, SlotSpec):
            return (torch.empty(count, *spec.shape, dtype=torch.float32, device=self.device),)
        widths = [spec.kv * spec.dim] * 2 if isinstance(spec, Heads) else [spec.rank, spec.rotary_dim]
        return tuple(
            torch.empty(count * PAGE_SIZE, each, dtype=self.cache_dtype, device=self.device) for each in widths
        )

    def prepare(self, forward: Callable[[TensorBatch], Tensor]) -> RunStep:
        @torch.inference_mode()
        def run(step: Step) -> Result:
            return Result(forward(TensorBatch.of(step, self.device)).float().cpu().numpy())

        return run

    def token_ids(self, batch: TensorBatch) -> Tensor:
        return batch.token_ids[:, None]

    def embed(self, batch: TensorBatch, table: Table, scale: float = 1.0) -> Tensor:
        ids = batch.token_ids
        rows: Tensor = (
            _quantized(table)[0, ids].restored(table.layout.inputs) if isinstance(table, Matrix) else table[ids]
        )
        return rows.to(self.dtype) * scale

    def embed_positions(self, batch: TensorBatch, table: Tensor) -> Tensor:
        return table.index_select(0, batch.positions)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._finish(defaults.rms_norm(x, norm), residual)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        y = _multiply(x, matrix, 0)
        return y if matrix.layout.exact else self._finish(y, residual)

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        heads = x.float().unflatten(1, (matrix.layout.count, -1))[..., : matrix.layout.inputs]
        return self._finish(torch.einsum("thi,hoi->tho", heads, matrix.tensors["weight"]).flatten(1))

    def route(self, logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Choices[Tensor]:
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
        self,
        x: Tensor,
        choices: Choices[Tensor],
        up: Matrix,
        down: Matrix,
        residual: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in choices.experts.unique().tolist():
            tokens, places = torch.where(choices.experts == expert)
            inner = _multiply(x[tokens], up, expert)
            answers = _multiply(defaults.activate(inner, activation) if activation else inner, down, expert)
            total.index_add_(0, tokens, answers * choices.weights[tokens, places, None])
        return self._finish(total, residual)

    def rope_angles(self, batch: TensorBatch, frequencies: Tensor, magnitude: float) -> Angles[Tensor]:
        angles = batch.positions[:, None] * frequencies
        return Angles(torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude)

    def write_cache(
        self,
        batch: TensorBatch,
        qkv: Tensor,
        angles: Angles[Tensor],
        cache: Cache[Heads],
        norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        heads = cache.spec
        queries, keys, values = qkv.float().unflatten(-1, (-1, heads.dim)).split([heads.queries, heads.kv, heads.kv], 1)
        if norms:
            queries, keys = defaults.rms_norm(queries, norms[0]), defaults.rms_norm(keys, norms[1])
        _write(batch, cache, _turn(keys, angles.rows), values)
        return _turn(queries, angles.rows).flatten(1)

    def write_latent_cache(
        self,
        batch: TensorBatch,
        queries: Tensor,
        absorbed: Tensor,
        latents: Tensor,
        angles: Angles[Tensor],
        cache: Cache[LatentHeads],
        norm: Norm,
    ) -> Tensor:
        def turned_end(x: Tensor) -> Tensor:
            end = x[..., -heads.rotary_dim :]
            return _turn(torch.cat([end[..., 0::2], end[..., 1::2]], dim=-1) if heads.interleaved else end, angles.rows)

        heads, latents = cache.spec, latents.float()[:, None]
        queries, absorbed = (x.float().unflatten(1, (heads.queries, -1)) for x in (queries, absorbed))
        _write(batch, cache, defaults.rms_norm(latents[..., : heads.rank], norm), turned_end(latents))
        return torch.cat([absorbed, turned_end(queries)], dim=-1).flatten(1)

    def attend(
        self, batch: TensorBatch, queries: Tensor, cache: Cache[Heads | LatentHeads], lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        heads, mixes, totals = cache.spec, [], []
        for rows, places in batch.contexts(cache):
            keys, values = (tensor[places].float().unflatten(1, (heads.kv, -1)) for tensor in cache.tensors)
            if isinstance(heads, LatentHeads):
                keys, values = torch.cat([keys, values], dim=-1), keys
            grouped = queries[rows].float().unflatten(1, (heads.kv, -1, keys.shape[-1]))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * heads.scale
            if heads.soft_cap:
                scores = defaults.soft_cap(scores, heads.soft_cap)
            order = torch.arange(len(places), device=places.device)
            age = order[-len(grouped) :, None] - order
            if heads.is_causal:
                scores = scores.masked_fill((age < 0) | (age >= (heads.window or len(places))), -torch.inf)
            mixes.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values))
            totals += [scores.logsumexp(-1).flatten(0, 1).T] if lse else []
        return self._finish(torch.cat(mixes).flatten(1)), torch.cat(totals) if lse else None

    def output_rows(self, batch: TensorBatch, x: Tensor) -> Tensor:
        return x if batch.output_rows is None else x[batch.output_rows]

    def apply(self, function: RowsFunction, inputs: Sequence[Tensor], outputs: Sequence[RowsSpec]) -> Sequence[Tensor]:
        return function(*inputs)

    def _finish(self, y: Tensor, residual: Tensor | None = None) -> Tensor:
        return (y if residual is None else y + residual).to(self.dtype)


def _quantized(matrix: Matrix) -> Rotated:
    assert matrix.layout.format
    assert issubclass(matrix.layout.format, Rotated)
    return matrix.layout.format(**{name: tensor for name, tensor in matrix.tensors.items() if name != "bias"})


def _multiply(x: Tensor, matrix: Matrix, index: int) -> Tensor:
    tensors, layout = matrix.tensors, matrix.layout
    if "weight" in tensors:
        y = (x.to(tensors["weight"].dtype) @ tensors["weight"][index].T).float()
    else:
        y = _quantized(matrix)[index].multiply(x)
    y = (y + tensors["bias"][index] if "bias" in tensors else y) * layout.scale
    if not layout.gate:
        return y
    gate, up = y.chunk(2, dim=-1)
    return (functional.silu(gate) if layout.gate == "silu" else functional.gelu(gate, approximate="tanh")) * up


def _turn(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    pairs = cos.shape[-1]
    first, second, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _write(batch: TensorBatch, cache: Cache[Heads | LatentHeads], *halves: Tensor) -> None:
    places = torch.cat([places[rows.start - rows.stop :] for rows, places in batch.contexts(cache)])
    for tensor, half in zip(cache.tensors, halves, strict=True):
        largest = torch.finfo(tensor.dtype).max
        tensor[places] = half.flatten(1).clamp(-largest, largest).to(tensor.dtype)
