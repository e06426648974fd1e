"""The kernels for the recurrences, and for sparse attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu.batch import CpuBatch
from treadle.backends.cpu.recorder import Buffer, Recorder, check_head, paging
from treadle.backends.operands import Cache, Compression, Decay, Scan, Selection, SlotSpec, TokenSpec


class StateOperators(Recorder):
    def convolve(
        self,
        batch: CpuBatch,
        x: Buffer,
        weight: Tensor,
        cache: Cache[SlotSpec],
        bias: Tensor | None = None,
        silu: bool = True,
    ) -> Buffer:
        out = self._like(x, x.shape[1])
        self._emit(ops.convolve(*_slots(batch, cache), x.data, weight, bias, silu, cache.tensors[0], out.data))
        return out

    def delta_rule(self, batch: CpuBatch, qkv: Buffer, gates: Buffer, decay: Decay, cache: Cache[SlotSpec]) -> Buffer:
        out, ending = self._recurrence(qkv, cache)
        self._emit(ops.delta_rule(*_slots(batch, cache), qkv.data, gates.heads(2), decay.rate, decay.bias, *ending))
        return out

    def channel_delta_rule(
        self, batch: CpuBatch, qkv: Buffer, strengths: Buffer, decays: Buffer, decay: Decay, cache: Cache[SlotSpec]
    ) -> Buffer:
        (out, ending), heads = self._recurrence(qkv, cache), len(decay.rate)
        gates = strengths.data, decays.heads(heads), decay.rate, decay.bias.view(heads, -1)
        self._emit(ops.channel_delta_rule(*_slots(batch, cache), qkv.data, *gates, *ending))
        return out

    def selective_scan(self, batch: CpuBatch, xbc: Buffer, times: Buffer, scan: Scan, cache: Cache[SlotSpec]) -> Buffer:
        (out, ending), (least, most) = self._recurrence(xbc, cache), scan.limits
        inputs = *_slots(batch, cache), xbc.data, times.data, scan.decay.rate, scan.decay.bias, scan.skip
        self._emit(ops.selective_scan(*inputs, least, most, *ending))
        return out

    def write_tokens(self, batch: CpuBatch, x: Buffer, cache: Cache[TokenSpec]) -> None:
        self._emit(ops.write_tokens(*paging(batch, cache), x.data, cache.tensors[0]))

    def write_compressed(
        self, batch: CpuBatch, recent: Selection[Buffer], how: Compression, cache: Cache[TokenSpec]
    ) -> None:
        check_head(cache.spec.width)
        inputs = *paging(batch, cache), recent.places.data, torch.unflatten(recent.cache.tensors[0], 1, (2, -1))
        settings = how.bias, how.norm.weight, how.norm.eps, how.frequencies, how.magnitude
        self._emit(ops.write_compressed(*inputs, *settings, cache.tensors[0]))

    def latest_tokens(self, batch: CpuBatch, cache: Cache[TokenSpec], count: int) -> Buffer:
        places = Buffer(batch.tokens, self._buffers, (self.limits.tokens, count), torch.int32)
        self._emit(ops.latest_tokens(*paging(batch, cache), cache.spec.stride, places.data))
        return places

    def select_tokens(
        self, batch: CpuBatch, queries: Buffer, weights: Buffer, cache: Cache[TokenSpec], count: int
    ) -> Buffer:
        check_head(cache.spec.width)
        places, scratch = (
            self._like(queries, count, dtype=torch.int32),
            self._like(queries, count, 8, dtype=torch.uint8),
        )
        inputs = cache.spec.stride, queries.heads(weights.shape[1]), weights.data, cache.tensors[0]
        self._emit(ops.select_tokens(*paging(batch, cache), *inputs, scratch.data, places.data))
        return places

    def attend_selected(
        self,
        queries: Buffer,
        selections: Sequence[Selection[Buffer]],
        heads: int,
        scale: float,
        ends: Buffer | None = None,
        sinks: Tensor | None = None,
    ) -> Buffer:
        out, first, last = self._like(queries, queries.shape[1]), selections[0], selections[-1]
        check_head(max(rank := queries.shape[1] // heads, first.cache.spec.width - rank))
        inputs = queries.count, queries.heads(heads), ends.heads(heads) if ends else None
        more = None if last is first else last.places.data, last.cache.tensors[0]
        self._emit(
            ops.attend_selected(
                *inputs, first.places.data, first.cache.tensors[0], *more, scale, sinks, out.heads(heads)
            )
        )
        return out

    def _recurrence(self, x: Buffer, cache: Cache[SlotSpec]) -> tuple[Buffer, tuple[int, Tensor, Tensor]]:
        """The output, and the arguments with which each recurrence ends. The first counts a row's keys."""
        heads, value_dim, key_dim = cache.spec.shape
        check_head(key_dim)
        out, keys = self._like(x, heads * value_dim), (x.shape[1] - heads * value_dim) // (2 * key_dim)
        return out, (keys, cache.tensors[0], out.heads(heads))


def _slots(batch: CpuBatch, cache: Cache[SlotSpec]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return batch.sequences, batch.bounds, *batch.tables[cache.group]
