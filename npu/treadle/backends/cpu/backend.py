"""The operators that every backend has, as calls of the C++ kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu import abi
from treadle.backends.cpu.batch import CpuBatch
from treadle.backends.cpu.library import TUNED
from treadle.backends.cpu.memory import reserve
from treadle.backends.cpu.packing import Packer, block_format, product
from treadle.backends.cpu.recorder import Buffer, check_head, paging
from treadle.backends.cpu.row_operators import RowOperators
from treadle.backends.cpu.state_operators import StateOperators
from treadle.backends.interface import Setup
from treadle.backends.operands import (
    Activation,
    Angles,
    Cache,
    Choices,
    Heads,
    LatentHeads,
    Layout,
    LowRank,
    Matrix,
    Norm,
    OwnCacheSpec,
    Projection,
    Routing,
    SlotSpec,
    Table,
)
from treadle.backends.step import PAGE_SIZE
from treadle.weights.formats import Int4Weight

_GATES = {"silu": ops.Epilogue.SILU_GATED, "gelu": ops.Epilogue.GELU_GATED}


class CpuBackend(RowOperators, StateOperators):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.cache_dtype not in (torch.float32, torch.int16, torch.int8):
            raise ValueError(f"the CPU kernels have no {self.cache_dtype} cache")
        threads, eager = setup.threads, self._eager
        self._packer = Packer(self._kernels, self.dtype)
        self._last_norm: tuple[abi.Call, Tensor, Norm] | None = None
        self._attention_scratch = reserve((1 << 22,), torch.float32)
        self.is_tuned = self._kernels.instruction_set in TUNED
        kernels = f"{self._kernels.instruction_set} kernels" + ("" if self.is_tuned else " (not tuned for speed)")
        self.description = f"cpu, {kernels}, {threads} thread{'s' * (threads > 1)}" + (", eager" if eager else "")

    def matrix(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        return self._packer.pack(layout, stack)

    def adopt(self, matrix: Matrix) -> Matrix:
        return self._packer.adopt(matrix)

    def adapted(self, matrix: Matrix, update: LowRank) -> Matrix:
        return replace(matrix, adapters=self._packer.pack_update(matrix.layout, update))

    def _blocks(self, spec: OwnCacheSpec, count: int) -> tuple[Tensor, ...]:
        if isinstance(spec, SlotSpec):
            return (reserve((count, *spec.shape), torch.float32),)
        check_head(spec.dim if isinstance(spec, Heads) else max(spec.rank, spec.rotary_dim))
        keys, values = (spec.dim, spec.dim) if isinstance(spec, Heads) else (spec.rank + spec.rotary_dim, 0)
        # As kernels/formats/pages.h lays it out.
        padded, size = keys + keys % 2 + values + -values % ops.PANEL, self.cache_dtype.itemsize
        return (reserve((count, spec.kv, PAGE_SIZE * (padded * size + 8 * (size < 4))), torch.uint8),)

    def embed(self, batch: CpuBatch, table: Table, scale: float = 1.0) -> Buffer:
        if not isinstance(table, Matrix):
            return self._gather(batch.tokens, batch.token_ids, table, scale)
        out = Buffer(batch.tokens, self._buffers, (len(batch.token_ids), table.layout.inputs), torch.float32)
        ids, weight = (batch.tokens, batch.token_ids), table.tensors["weight"][0]
        if (format := block_format(table.layout)) is not None:
            self._emit(ops.gather_blocks(*ids, format, weight, scale, out.data))
        else:
            self._emit(ops.gather_int8(*ids, weight, table.tensors["signs"], scale, out.data))
        return out

    def embed_positions(self, batch: CpuBatch, table: Tensor) -> Buffer:
        return self._gather(batch.tokens, batch.positions, table)

    def embed_types(self, batch: CpuBatch, table: Tensor) -> Buffer:
        return self._gather(batch.tokens, batch.token_types, table)

    def pool(self, batch: CpuBatch, x: Buffer, mode: Literal["cls", "mean", "max"]) -> Buffer:
        out = Buffer(batch.sequences, self._buffers, x.shape, torch.float32)
        self._emit(ops.pool(batch.sequences, batch.bounds, x.data, ops.PoolingMode[mode.upper()], out.data))
        return out

    def rms_norm(self, x: Buffer, norm: Norm, residual: Buffer | None = None) -> Buffer:
        out = residual or self._like(x, len(norm.weight))
        self._emit(call := ops.rms_norm(x.count, x.data, norm.weight, norm.eps, out is residual, out.data))
        self._last_norm = None if residual else (call, x.data, norm)
        return out

    def linear(self, x: Buffer, matrix: Matrix, residual: Buffer | None = None) -> Buffer:
        inputs, layout = self._inputs_for(matrix, x), matrix.layout
        if not matrix.adapters:
            return self._multiply(inputs, matrix, residual)
        # The update comes before a gate, so the product is first stored as it lies in its panels.
        down, up, layers, bounds = (matrix.adapters[name] for name in ("down", "up", "layers", "bounds"))
        base = self._multiply(inputs, replace(matrix, layout=replace(layout, gate=None, outputs=(layers.numel(),))))
        rows, shrunk = (x.count, self._adapters_of(x)), self._like(x, down.shape[1])
        out, epilogue = residual or self._like(x, layout.width), _epilogue(layout, residual)
        self._emit(ops.lora_shrink(*rows, x.data, down, shrunk.data))
        self._emit(ops.lora_expand(*rows, base.heads(len(layers)), shrunk.data, up, layers, bounds, epilogue, out.data))
        return out

    def linear_heads(self, x: Buffer, matrix: Matrix) -> Buffer:
        heads = matrix.layout.count
        out = self._like(x, heads * matrix.layout.width)
        self._emit(ops.linear_heads(x.count, x.heads(heads), matrix.tensors["weight"], out.heads(heads)))
        return out

    def route(self, logits: Buffer, routing: Routing, choice_bias: Tensor | None) -> Choices[Buffer]:
        weights, experts = self._like(logits, routing.chosen), self._like(logits, routing.chosen, dtype=torch.int32)
        rules = (routing.sigmoid, choice_bias, routing.groups, routing.kept_groups, routing.normalize, routing.scale)
        self._emit(ops.route(logits.count, logits.data, *rules, weights.data, experts.data))
        return Choices(weights, experts)

    def experts(
        self,
        x: Buffer,
        choices: Choices[Buffer],
        up: Matrix,
        down: Matrix,
        residual: Buffer | None = None,
        activation: Activation | None = None,
    ) -> Buffer:
        chosen, count = choices.experts.data, down.layout.count
        # Not from the pool: kernels size their loops by these two, so they must be written only once in a step.
        pairs = reserve((1,), torch.int32)
        bands = reserve((count + chosen.numel() // ops.BAND_ROWS + 1, 3), torch.int32)
        slots = self._like(x, chosen.shape[1], dtype=torch.int32)
        sources = Buffer(pairs, self._buffers, (chosen.numel(),), torch.int32)
        inputs = self._inputs_for(up, x)  # A token is quantised once, for all of its experts.
        self._emit(ops.sort_pairs(x.count, chosen, count, slots.data, pairs, sources.data, bands))
        inner = self._multiply(inputs, up, bands=bands, sources=sources)
        inner = self.activate(inner, activation) if activation else inner
        answers = self._multiply(self._inputs_for(down, inner), down, bands=bands)
        out = residual or self._like(x, down.layout.width)
        self._emit(ops.combine(x.count, answers.data, choices.weights.data, slots.data, out is residual, out.data))
        return out

    def rope_angles(self, batch: CpuBatch, frequencies: Tensor, magnitude: float) -> Angles[Buffer]:
        out = Buffer(batch.tokens, self._buffers, (self.limits.tokens, 2 * len(frequencies)), torch.float32)
        self._emit(ops.rope_angles(out.count, batch.positions, frequencies, magnitude, out.heads(2)))
        return Angles(out)

    def write_cache(
        self,
        batch: CpuBatch,
        qkv: Buffer,
        angles: Angles[Buffer],
        cache: Cache[Heads],
        norms: tuple[Norm, Norm] | None = None,
    ) -> Buffer:
        inputs = qkv.heads(cache.spec.queries + 2 * cache.spec.kv)
        query_norm, key_norm, eps = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
        settings = angles.rows.heads(2), query_norm, key_norm, eps
        self._emit(ops.rope_and_cache(*paging(batch, cache), *settings, inputs, *self._pages(cache)))
        return qkv  # `attend` skips the keys and values.

    def write_latent_cache(
        self,
        batch: CpuBatch,
        queries: Buffer,
        absorbed: Buffer,
        latents: Buffer,
        angles: Angles[Buffer],
        cache: Cache[LatentHeads],
        norm: Norm,
    ) -> Buffer:
        heads, count = cache.spec, cache.spec.queries
        out = self._like(queries, count * (heads.rank + heads.rotary_dim))
        settings = (angles.rows.heads(2), heads.interleaved, norm.weight, norm.eps)
        rows = (queries.heads(count), absorbed.heads(count), latents.data, out.heads(count))
        self._emit(ops.rope_and_cache_latent(*paging(batch, cache), *settings, *rows, *self._pages(cache)))
        return out

    def attend(
        self, batch: CpuBatch, queries: Buffer, cache: Cache[Heads | LatentHeads], lse: bool = False
    ) -> tuple[Buffer, Buffer | None]:
        heads, is_latent = cache.spec, isinstance(cache.spec, LatentHeads)
        key_dim, dim = (heads.dim,) * 2 if isinstance(heads, Heads) else (heads.rank + heads.rotary_dim, heads.rank)
        out, totals = self._like(queries, heads.queries * dim), self._like(queries, heads.queries) if lse else None
        last_visible = batch.positions if heads.is_causal else batch.last_positions
        query_heads = queries.heads(queries.shape[1] // key_dim)
        inputs = *paging(batch, cache), last_visible, query_heads, *self._pages(cache), is_latent
        scoring = (heads.scale, heads.window, heads.soft_cap, self._attention_scratch)
        self._emit(ops.attend(*inputs, *scoring, out.heads(heads.queries), totals.data if totals else None))
        return out, totals

    def output_rows(self, batch: CpuBatch, x: Buffer) -> Buffer:
        return self._gather(batch.outputs, batch.output_rows, x.data)

    def token_ids(self, batch: CpuBatch) -> Buffer:
        out = Buffer(batch.tokens, self._buffers, (1,), torch.int32)
        out.data = batch.token_ids[:, None]
        return out

    def _inputs_for(self, matrix: Matrix, x: Buffer) -> Buffer:
        if not matrix.layout.format:
            return x
        in_blocks = block_format(matrix.layout) is not None
        group_bytes = ops.INPUT_BLOCKS_BYTES if in_blocks else ops.INPUT_GROUP_BYTES
        inputs = self._like(x, -(-matrix.layout.inputs // ops.GROUP), group_bytes, dtype=torch.uint8)
        source: tuple[Tensor, Tensor | None, float, Tensor | None] = x.data, None, 0.0, None
        if self._last_norm and self._recording:
            call, before, norm = self._last_norm
            # The norm that has just made `x` joins the pass that quantises it.
            if self._recording[-1] is call and call.tensors[-1] is x.data:
                self._recording.pop()
                source = before, norm.weight, norm.eps, x.data
        if in_blocks:
            order = (matrix.sections or [matrix])[0].tensors.get("order")
            self._emit(ops.quantize_blocks(x.count, *source, order, inputs.data))
        else:
            for_int4 = matrix.layout.format is Int4Weight
            self._emit(ops.quantize(x.count, *source, matrix.tensors["signs"], for_int4, inputs.data))
        return inputs

    def _multiply(
        self,
        inputs: Buffer,
        matrix: Matrix,
        residual: Buffer | None = None,
        bands: Tensor | None = None,
        sources: Buffer | None = None,
    ) -> Buffer:
        layout, column = matrix.layout, 0
        out = residual or self._like(sources or inputs, layout.width)
        epilogue, experts = _epilogue(layout, residual), (bands, sources.data if sources else None)
        for section in matrix.sections or [matrix]:
            weight, bias = section.tensors["weight"], section.tensors.get("bias")
            bias = None if bias is None else bias.view(layout.count, -1, ops.PANEL)
            multiply = product(section.layout, column)
            self._emit(multiply(inputs.count, inputs.data, weight, bias, layout.scale, epilogue, *experts, out.data))
            column += section.layout.width
        return out

    def _pages(self, cache: Cache[Heads | LatentHeads]) -> tuple[int, Tensor]:
        return self.cache_dtype.itemsize, cache.tensors[0]

    def _gather(self, count: Tensor, indices: Tensor, table: Tensor, scale: float = 1.0) -> Buffer:
        out = Buffer(count, self._buffers, (len(indices), table.shape[1]), torch.float32)
        self._emit(ops.gather_rows(count, indices, table, scale, out.data))
        return out


def _epilogue(layout: Layout, residual: Buffer | None) -> ops.Epilogue:
    return _GATES[layout.gate] if layout.gate else ops.Epilogue.ADD if residual else ops.Epilogue.STORE
