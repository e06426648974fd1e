"""Grouped-query attention, over the whole context or a window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from treadle.backends.operands import Angles, Batch, CacheSpec, Heads, Rows
from treadle.model.layers.kind import Builder, Mix, Mixer, Shard
from treadle.model.parameters import MatrixSpec, NormSpec, times
from treadle.model.rope import Rope


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    heads: Heads
    rope: Rope
    qkv: MatrixSpec
    """The queries are one projection, or one for each head."""
    head_norms: tuple[NormSpec, NormSpec] | None = None
    """For each query head, and each key head."""
    gates: MatrixSpec | None = None
    """A projection for each head, whose sigmoid multiplies that head's output."""

    def state(self) -> Sequence[CacheSpec]:
        return [self.heads]

    def shard(self, shard: Shard) -> Self:
        total, dim, (*queries, keys, values) = self.heads.queries, self.heads.dim, self.qkv.stack[0]
        own, count, sharers = shard.heads(total), total // shard.plan.attn_tp_size, total // self.heads.kv
        # A key-value head goes to every rank that has one of its queries, once for each run of equal length.
        kv = [query // sharers for query in range(own.start, own.stop, math.gcd(count, sharers))]
        parts = queries[own] if len(queries) > 1 else [queries[0].part(times(own, dim))]
        parts += [whole.part(slice(head * dim, (head + 1) * dim)) for whole in (keys, values) for head in kv]
        return replace(
            self,
            heads=replace(self.heads, queries=count, kv=len(kv)),
            qkv=replace(self.qkv, stack=[parts]),
            gates=self.gates and replace(self.gates, stack=[self.gates.stack[0][own]]),
            output=shard.output(self.output, total),
        )

    def build(self, builder: Builder) -> Mix:
        backend, load, rope = builder.backend, builder.load, builder.rope(self.rope)
        qkv, gates, cache = load.matrix(self.qkv), self.gates and load.matrix(self.gates), backend.cache(self.heads)
        norms = self.head_norms and (load.norm(self.head_norms[0]), load.norm(self.head_norms[1]))
        if gates:
            backend.require("gate")

        def mix(batch: Batch, x: Rows, angles: Sequence[Angles[Rows]]) -> Rows:
            queries = backend.write_cache(batch, backend.linear(x, qkv), angles[rope], cache, norms)
            attended, _ = backend.attend(batch, queries, cache)
            return backend.gate(attended, backend.linear(x, gates), "sigmoid") if gates else attended

        return mix
