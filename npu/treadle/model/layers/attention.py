"""Grouped-query attention, over the whole context or a window."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from treadle.backends.operands import CacheSpec, Heads, Norm, Rotary, Rows
from treadle.distributed.plan import share
from treadle.model.layers.kind import Builder, Forward, Mixer, Shard, Transform
from treadle.model.parameters import MatrixSpec, NormSpec, VectorSpec, times
from treadle.model.rope import Rope
from treadle_common.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    heads: Heads
    rope: Rope
    qkv: MatrixSpec
    head_norms: tuple[NormSpec, NormSpec] | None = None
    """For each query head, and each key head."""
    joint_norms: tuple[NormSpec, NormSpec] | None = None
    """For all the queries together, and all the keys."""
    value_norm_eps: float | None = None
    """Of a norm with no weight on each value head."""
    query_growth: tuple[float, int] | None = None
    """With `(beta, span)`, a query is multiplied by `1 + beta * log(1 + position // span)`."""
    sinks: VectorSpec | None = None
    """For each head, the score of a key whose value is zero."""
    gates: MatrixSpec | None = None
    """A projection to each head or to each of their values, whose sigmoid multiplies the output."""

    def state(self) -> Sequence[CacheSpec]:
        return [self.heads]

    def lends(self) -> Heads:
        return self.heads

    def shard(self, shard: Shard) -> Self:
        if self.joint_norms:
            raise UserError("this model norms the queries of all its heads together, so attn_tp_size must be 1")
        total, dim, (own, kv, heads) = self.heads.queries, self.heads.dim, _own_heads(self.heads, shard)
        singles = [slice(first + head, first + head + 1) for first in (total, total + self.heads.kv) for head in kv]
        return replace(
            self,
            heads=heads,
            qkv=self.qkv.take(*(times(span, dim) for span in (own, *singles))),
            sinks=self.sinks and replace(self.sinks, spans=[own]),
            gates=self.gates and self.gates.take(times(own, self.gates.outputs // total)),
            output=shard.output(self.output, total, own),
        )

    def build(self, builder: Builder) -> Transform:
        backend, load, rope = builder.backend, builder.load, builder.rope(self.rope)
        project, gates = self._projection(builder), self.gates and load.matrix(self.gates)
        scratch = None if self.heads.is_causal else builder.caches.get(self.heads)  # No later step reads its pages.
        cache = builder.caches[self.heads] = scratch or backend.cache(self.heads)
        norms = self.head_norms and (load.norm(self.head_norms[0]), load.norm(self.head_norms[1]))
        minus_sinks = backend.vector(-load.vector(self.sinks)) if self.sinks else None
        growth, gates_heads = None, gates and gates.layout.width == self.heads.queries
        if self.query_growth:
            beta, span = self.query_growth
            spans = torch.arange(backend.limits.context, device="cpu")[:, None] // span
            growth = backend.vector(1 + beta * spans.float().log1p())
        backend.require(
            multiply=self.query_growth, gate_heads=self.sinks or gates_heads, gate=gates and not gates_heads
        )

        def mix(forward: Forward, x: Rows) -> Rows:
            queries = backend.write_cache(forward.batch, project(x), forward.angles[rope], cache, norms)
            if growth is not None:
                queries = backend.multiply(queries, backend.embed_positions(forward.batch, growth))
            attended, lse = backend.attend(forward.batch, queries, cache, self.heads.needs_lse)
            if lse is not None:
                attended = backend.gate_heads(attended, lse, minus_sinks)
            if not gates:
                return attended
            logits = backend.linear(x, gates)
            return backend.gate_heads(attended, logits) if gates_heads else backend.gate(attended, logits, "sigmoid")

        return mix

    def _projection(self, builder: Builder) -> Callable[[Rows], Rows]:
        """To queries, keys and values, with the norms that `write_cache` does not apply."""
        backend, heads, qkv = builder.backend, self.heads, builder.load.matrix(self.qkv)
        starts = 0, heads.queries * heads.dim, (heads.queries + heads.kv) * heads.dim
        norms = {start: builder.load.norm(each, 1) for start, each in zip(starts, self.joint_norms or (), strict=False)}
        if self.value_norm_eps is not None:
            norms[starts[2]] = Norm(backend.vector(torch.ones(heads.kv, heads.dim, device="cpu")), self.value_norm_eps)
        backend.require(norm_groups=norms)

        def project(x: Rows) -> Rows:
            x = backend.linear(x, qkv)
            for start, norm in norms.items():
                x = backend.norm_groups(x, norm, start)
            return x

        return project


@dataclass(frozen=True, kw_only=True)
class SharedAttention(Mixer):
    """Has only queries, and reads the cache of the last `Attention` with the same heads."""

    heads: Heads
    rope: Rope
    query: MatrixSpec
    head_norm: NormSpec

    def state(self) -> Sequence[CacheSpec]:
        return []

    def borrows(self) -> Heads:
        return self.heads

    def shard(self, shard: Shard) -> Self:
        own, _, heads = _own_heads(self.heads, shard)
        output = shard.output(self.output, self.heads.queries, own)
        return replace(self, heads=heads, query=self.query.take(times(own, heads.dim)), output=output)

    def build(self, builder: Builder) -> Transform:
        backend, rope, cache = builder.backend, builder.rope(self.rope), builder.caches[self.heads]
        if backend.cache_dtype == torch.int8:  # Only `write_cache` rotates queries as such a cache's keys are.
            raise UserError("--kv-cache-dtype int8 is not implemented for layers that share a cache; leave it out")
        backend.require("norm_groups", "rotate")
        query, one = builder.load.matrix(self.query), builder.load.norm(self.head_norm)
        norm = Norm(backend.vector(one.weight.expand(self.heads.queries, -1)), one.eps)

        def mix(forward: Forward, x: Rows) -> Rows:
            queries = backend.norm_groups(backend.linear(x, query), norm)
            queries = backend.rotate(queries, forward.angles[rope], Rotary(self.heads.dim))
            return backend.attend(forward.batch, queries, cache)[0]

        return mix


def _own_heads(heads: Heads, shard: Shard) -> tuple[slice, list[int], Heads]:
    """A rank's query heads, its key-value heads, and what they make together."""
    size, sharers = shard.plan.attn_tp_size, heads.queries // heads.kv
    is_uneven = heads.queries % size and heads.kv >= size  # The cuts then lie between key-value heads.
    own = times(share(heads.kv, size, shard.rank), sharers) if is_uneven else shard.heads(heads.queries)
    count = own.stop - own.start
    # A key-value head goes to every rank that has one of its queries, once for each run of equal length.
    kv = [query // sharers for query in range(own.start, own.stop, math.gcd(count, sharers))]
    return own, kv, replace(heads, queries=count, kv=len(kv))
