"""Each operator as calls of the C++ kernels, run one by one or recorded once and replayed."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu import abi
from treadle.backends.cpu.batch import Batch
from treadle.backends.cpu.library import Kernels, Program
from treadle.backends.cpu.memory import BufferPool, reserve
from treadle.backends.cpu.packing import Packer, is_int4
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
    Room,
    Routing,
    RowsFunction,
    Table,
)
from treadle.step import PAGE_SIZE, Limits, Logits, RunStep, Step
from treadle_common.errors import UserError

_MOST_VALUE_DIM = 512
_GATES = {"silu": ops.Epilogue.SILU_GATED, "gelu": ops.Epilogue.GELU_GATED}


class Rows:
    """A buffer with room for the largest step, and the address that says how many of its rows a step uses."""

    def __init__(self, count: Tensor, pool: BufferPool, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.count = count
        self.data = pool.lend(self, shape, dtype)

    def heads(self, count: int) -> Tensor:
        return torch.unflatten(self.data, 1, (count, -1))


class CpuBackend(Backend):
    def __init__(self, formats: Formats, limits: Limits, threads: int, eager: bool) -> None:
        super().__init__(formats, limits)
        self._kernels = Kernels(threads)
        self._packer = Packer(self._kernels, formats)
        self._eager = eager
        self._recording: list[abi.Call | Callable[[], None]] = []
        self._buffers = BufferPool()
        self._attention_scratch = reserve((1 << 22,), torch.float32)
        self.is_tuned = self._kernels.instruction_set in ("avx2", "avx512_vnni")
        kernels = f"{self._kernels.instruction_set} kernels" + ("" if self.is_tuned else " (not tuned for speed)")
        self.description = f"cpu, {kernels}, {threads} thread{'s' * (threads > 1)}" + (", eager" if eager else "")

    def vector(self, values: Tensor) -> Tensor:
        return values.to("cpu", torch.float32, copy=True)

    def table(self, embeddings: Tensor) -> Tensor:
        # Left in the checkpoint's file, so only the rows in use take memory.
        return embeddings

    def matrix(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        return self._packer.pack(layout, stack)

    def cache(self, heads: Heads | LatentHeads) -> list[Tensor]:
        pages, dtype = self.limits.pages, self.formats.cache
        if (heads.dim if isinstance(heads, Heads) else max(heads.rank, heads.rotary_dim)) > _MOST_VALUE_DIM:
            raise UserError(f"the CPU kernels take heads of up to {_MOST_VALUE_DIM} values; use --backend reference")
        if isinstance(heads, LatentHeads):
            return [reserve((pages, 1, heads.rank + heads.rotary_dim, PAGE_SIZE), dtype)]
        keys = reserve((pages, heads.kv, heads.dim, PAGE_SIZE), dtype)
        return [keys, reserve((pages, heads.kv, -(-heads.dim // ops.PANEL), PAGE_SIZE, ops.PANEL), dtype)]

    def prepare(self, forward: Callable[[Batch], Rows]) -> RunStep:
        batch, kernels = Batch(self.limits), self._kernels

        def run_eagerly(step: Step) -> Logits:
            batch.fill(step)
            return forward(batch).data.numpy()[: len(step.output_rows)]

        if self._eager:
            return run_eagerly
        logits = forward(batch).data.numpy()
        stretches: list[Callable[[], None]] = []
        for is_native, calls in itertools.groupby(self._recording, lambda call: isinstance(call, abi.Call)):
            stretch: list[Any] = list(calls)
            stretches += [functools.partial(kernels.replay, Program(stretch))] if is_native else stretch
        # Another recording may run while this one waits in `apply`, so it gets buffers of its own.
        self._recording, self._buffers = [], BufferPool()

        def replay(step: Step) -> Logits:
            batch.fill(step)
            for stretch in stretches:
                stretch()
            return logits[: len(step.output_rows)]

        return replay

    def embed(self, batch: Batch, table: Table, scale: float = 1.0) -> Rows:
        if not isinstance(table, Matrix):
            return self._gather(batch.tokens, batch.token_ids, table, scale)
        out = Rows(batch.tokens, self._buffers, (len(batch.token_ids), table.layout.inputs), torch.float32)
        weight, signs = table.tensors["weight"][0], table.tensors["signs"]
        self._emit(ops.gather_int8(batch.tokens, batch.token_ids, weight, signs, scale, out.data))
        return out

    def rms_norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        out = residual or self._like(x, len(norm.weight))
        self._emit(ops.rms_norm(x.count, x.data, norm.weight, norm.eps, out is residual, out.data))
        return out

    def linear(self, x: Rows, matrix: Matrix, residual: Rows | None = None) -> Rows:
        return self._multiply(self._inputs_for(matrix, x), matrix, residual)

    def linear_heads(self, x: Rows, matrix: Matrix) -> Rows:
        heads = matrix.layout.count
        out = self._like(x, heads * matrix.layout.width)
        self._emit(ops.linear_heads(x.count, x.heads(heads), matrix.tensors["weight"], out.heads(heads)))
        return out

    def route(self, logits: Rows, routing: Routing, choice_bias: Tensor | None) -> Choices:
        weights, experts = self._like(logits, routing.chosen), self._like(logits, routing.chosen, dtype=torch.int32)
        rules = (routing.sigmoid, choice_bias, routing.groups, routing.kept_groups, routing.normalize, routing.scale)
        self._emit(ops.route(logits.count, logits.data, *rules, weights.data, experts.data))
        return Choices(weights, experts)

    def experts(self, x: Rows, choices: Choices, gated: Matrix, down: Matrix, residual: Rows | None = None) -> Rows:
        chosen, count = choices.experts.data, down.layout.count
        # Not from the pool: kernels size their loops by these two, so they must be written only once in a step.
        pairs = reserve((1,), torch.int32)
        bands = reserve((count + chosen.numel() // ops.BAND_ROWS + 1, 3), torch.int32)
        slots = self._like(x, chosen.shape[1], dtype=torch.int32)
        sources = Rows(pairs, self._buffers, (chosen.numel(),), torch.int32)
        self._emit(ops.sort_pairs(x.count, chosen, count, slots.data, pairs, sources.data, bands))
        # A token is quantised once, and then copied for each of its experts.
        inputs = self._inputs_for(gated, x)
        copies = Rows(pairs, self._buffers, (chosen.numel(), *inputs.data.shape[1:]), inputs.data.dtype)
        self._emit(
            ops.gather_bytes(
                pairs, sources.data, *(rows.data.flatten(1).view(torch.uint8) for rows in (inputs, copies))
            )
        )
        inner = self._multiply(copies, gated, bands=bands)
        answers = self._multiply(self._inputs_for(down, inner), down, bands=bands)
        out = residual or self._like(x, down.layout.width)
        self._emit(ops.combine(x.count, answers.data, choices.weights.data, slots.data, out is residual, out.data))
        return out

    def rope_angles(self, batch: Batch, frequencies: Tensor, magnitude: float) -> Rows:
        out = Rows(batch.tokens, self._buffers, (self.limits.tokens, 2, len(frequencies)), torch.float32)
        self._emit(ops.rope_angles(out.count, batch.positions, frequencies, magnitude, out.data))
        return out

    def attention(
        self,
        batch: Batch,
        qkv: Rows,
        angles: Rows,
        heads: Heads,
        cache: list[Tensor],
        norms: tuple[Norm, Norm] | None = None,
    ) -> Rows:
        out, inputs = self._like(qkv, heads.queries * heads.dim), qkv.heads(heads.queries + 2 * heads.kv)
        keys, values = cache
        query_norm, key_norm, eps = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
        self._emit(ops.rope_and_cache(*batch.paging, angles.data, query_norm, key_norm, eps, inputs, keys, values))
        scoring = (heads.scale, heads.window, heads.soft_cap, self._attention_scratch)
        self._emit(ops.attend(*batch.paging, inputs, keys, values, *scoring, out.heads(heads.queries)))
        return out

    def latent_attention(
        self,
        batch: Batch,
        queries: Rows,
        absorbed: Rows,
        latents: Rows,
        angles: Rows,
        heads: LatentHeads,
        cache: list[Tensor],
        norm: Norm,
    ) -> Rows:
        count, (keys,) = heads.queries, cache
        joined, out = self._like(queries, count, heads.rank + heads.rotary_dim), self._like(queries, count * heads.rank)
        settings = (angles.data, heads.interleaved, norm.weight, norm.eps)
        inputs = (queries.heads(count), absorbed.heads(count), latents.data)
        self._emit(ops.rope_and_cache_latent(*batch.paging, *settings, *inputs, joined.data, keys))
        scoring = (heads.scale, 0, 0.0, self._attention_scratch)
        self._emit(ops.attend(*batch.paging, joined.data, keys, None, *scoring, out.heads(count)))
        return out

    def output_rows(self, batch: Batch, x: Rows) -> Rows:
        return self._gather(batch.outputs, batch.output_rows, x.data)

    def token_ids(self, batch: Batch) -> Rows:
        out = Rows(batch.tokens, self._buffers, (1,), torch.int32)
        out.data = batch.token_ids[:, None]
        return out

    def apply(self, function: RowsFunction, inputs: Sequence[Rows], rooms: Sequence[Room]) -> Sequence[Rows]:
        outputs = [
            Rows(
                torch.zeros(1, dtype=torch.int32, device="cpu"), self._buffers, (room.most_rows, room.width), room.dtype
            )
            for room in rooms
        ]
        # Only the memory: a recording that held the `Rows` would keep their buffers from the next layer.
        sources, targets = ([(rows.count.numpy(), rows.data) for rows in side] for side in (inputs, outputs))

        def call() -> None:
            results = function(*(data[: count[0]] for count, data in sources))
            for (count, data), result in zip(targets, results, strict=True):
                count[0] = len(result)
                data[: len(result)] = result

        if self._eager:
            call()
        else:
            self._recording.append(call)
        return outputs

    def _inputs_for(self, matrix: Matrix, x: Rows) -> Rows:
        if "signs" not in matrix.tensors:
            return x
        quantize = ops.quantize_for_int4 if is_int4(matrix.tensors["weight"]) else ops.quantize
        inputs = self._like(x, -(-matrix.layout.inputs // ops.GROUP), ops.INPUT_GROUP_BYTES, dtype=torch.uint8)
        self._emit(quantize(x.count, x.data, matrix.tensors["signs"], inputs.data))
        return inputs

    def _multiply(
        self, inputs: Rows, matrix: Matrix, residual: Rows | None = None, bands: Tensor | None = None
    ) -> Rows:
        layout, weight, bias = matrix.layout, matrix.tensors["weight"], matrix.tensors.get("bias")
        out = residual or self._like(inputs, layout.width)
        epilogue = _GATES[layout.gate] if layout.gate else ops.Epilogue.ADD if residual else ops.Epilogue.STORE
        multiply = ops.linear_float
        if "signs" in matrix.tensors:
            multiply = ops.linear_int4 if is_int4(weight) else ops.linear_int8
        self._emit(multiply(inputs.count, inputs.data, weight, bias, layout.scale, epilogue, bands, out.data))
        return out

    def _gather(self, count: Tensor, indices: Tensor, table: Tensor, scale: float = 1.0) -> Rows:
        out = Rows(count, self._buffers, (len(indices), table.shape[1]), torch.float32)
        self._emit(ops.gather_rows(count, indices, table, scale, out.data))
        return out

    def _like(self, x: Rows, *shape: int, dtype: torch.dtype = torch.float32) -> Rows:
        """As many rows as `x` has, of another shape."""
        return Rows(x.count, self._buffers, (len(x.data), *shape), dtype)

    def _emit(self, call: abi.Call) -> None:
        if self._eager:
            self._kernels.run(call)
        else:
            self._recording.append(call)
