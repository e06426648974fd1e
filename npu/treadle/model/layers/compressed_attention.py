"""DeepSeek-V4's attention: over a window of tokens, and over runs of tokens that are each compressed to one key.

All heads share a key, which is also the value. Where runs are short, an indexer chooses among them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch

from treadle.backends.operands import Cache, Compression, Heads, Norm, Rotary, Rows, Selection, TokenSpec
from treadle.model.layers.kind import Builder, Declared, Forward, Mixer, Shard, Transform
from treadle.model.parameters import MatrixSpec, NormSpec, VectorSpec, times
from treadle.model.rope import Rope


@dataclass(frozen=True, kw_only=True)
class Compressor(Declared):
    projection: MatrixSpec
    """To a token's values, and to their gates."""
    bias: VectorSpec
    """As `Compression` has it."""
    norm: NormSpec

    @property
    def span(self) -> int:
        """Of the tokens that make one key."""
        return self.bias.shape[0] * self.bias.shape[1] // self.norm.length

    def state(self, window: int) -> list[TokenSpec]:
        """Recent tokens' projections, which share the attention's pages if its window is long enough; and the keys."""
        recent = TokenSpec(self.projection.outputs, max(window, self.span))
        return [recent, TokenSpec(self.norm.length, stride=self.bias.shape[0])]

    def build(self, builder: Builder, rope: Rope, window: int) -> Callable[[Forward, Rows], Cache[TokenSpec]]:
        backend, load = builder.backend, builder.load
        backend.require("write_compressed")
        projection, (recent, keys) = load.matrix(self.projection), map(backend.cache, self.state(window))
        rope = rope.within(backend.limits.context)
        frequencies = backend.vector(torch.tensor(rope.frequencies, device="cpu"))
        how = Compression(load.vector(self.bias), load.norm(self.norm), frequencies, rope.magnitude)

        def compress(forward: Forward, x: Rows) -> Cache[TokenSpec]:
            backend.write_tokens(forward.batch, backend.linear(x, projection), recent)
            places = backend.latest_tokens(forward.batch, recent, self.span)
            backend.write_compressed(forward.batch, Selection(places, recent), how, keys)
            return keys

        return compress


@dataclass(frozen=True, kw_only=True)
class RunIndexer(Declared):
    count: int
    compressor: Compressor
    query: MatrixSpec
    """From the compressed query."""
    head_weights: MatrixSpec

    def build(self, builder: Builder, rope: Rope, window: int) -> Callable[[Forward, Rows, Rows], Rows]:
        backend, angles, rotary = builder.backend, builder.rope(rope), _end(self.compressor.norm.length, rope)
        backend.require("select_tokens")
        compress, count = self.compressor.build(builder, rope, window), min(self.count, backend.limits.context)
        query, weights = builder.load.matrix(self.query), builder.load.matrix(self.head_weights)

        def select(forward: Forward, x: Rows, compressed: Rows) -> Rows:
            keys, queries = compress(forward, x), backend.linear(compressed, query)
            queries = backend.rotate(queries, forward.angles[angles], rotary)
            return backend.select_tokens(forward.batch, queries, backend.linear(x, weights), keys, count)

        return select


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(Mixer):
    heads: Heads
    rope: Rope
    query_compression: tuple[MatrixSpec, NormSpec]
    query: MatrixSpec
    key: MatrixSpec
    key_norm: NormSpec
    sinks: VectorSpec
    compressor: Compressor | None
    indexer: RunIndexer | None
    group_outputs: MatrixSpec
    """A matrix for each group of heads, which narrows their results."""

    def state(self) -> list[TokenSpec]:
        window, compressors = self.heads.window, (self.compressor, self.indexer and self.indexer.compressor)
        return [TokenSpec(self.heads.dim, window), *(own for each in compressors if each for own in each.state(window))]

    def shard(self, shard: Shard) -> Self:
        groups, own = (
            shard.heads(total := len(self.group_outputs.stack), "output groups"),
            shard.heads(self.heads.queries),
        )
        return replace(
            self,
            heads=replace(self.heads, queries=own.stop - own.start),
            query=self.query.rows(times(own, self.heads.dim)),
            sinks=replace(self.sinks, spans=[own]),
            group_outputs=replace(self.group_outputs, stack=self.group_outputs.stack[groups]),
            output=shard.output(self.output, total),
        )

    def build(self, builder: Builder) -> Transform:
        backend, load, heads, rope = builder.backend, builder.load, self.heads, builder.rope(self.rope)
        backend.require("norm_groups", "rotate", "write_tokens", "latest_tokens", "attend_selected")
        narrow, query, key, outputs = map(
            load.matrix, (self.query_compression[0], self.query, self.key, self.group_outputs)
        )
        narrow_norm, key_norm, sinks = (
            load.norm(self.query_compression[1]),
            load.norm(self.key_norm),
            load.vector(self.sinks),
        )
        head_norm = Norm(backend.vector(torch.ones(heads.queries, heads.dim, device="cpu")), key_norm.eps)
        compress = self.compressor and self.compressor.build(builder, self.rope, heads.window)
        select = self.indexer and self.indexer.build(builder, self.rope, heads.window)
        window, end = backend.cache(self.state()[0]), _end(heads.dim, self.rope)

        def mix(forward: Forward, x: Rows) -> Rows:
            batch, angles = forward.batch, forward.angles[rope]
            backend.write_tokens(
                batch, backend.rotate(backend.rms_norm(backend.linear(x, key), key_norm), angles, end), window
            )
            chosen = [Selection(backend.latest_tokens(batch, window, heads.window), window)]
            compressed = backend.rms_norm(backend.linear(x, narrow), narrow_norm)
            if compress:
                runs = compress(forward, x)
                most = -(-backend.limits.context // runs.spec.stride)
                places = select(forward, x, compressed) if select else backend.latest_tokens(batch, runs, most)
                chosen.append(Selection(places, runs))
            queries = backend.rotate(backend.norm_groups(backend.linear(compressed, query), head_norm), angles, end)
            mixed = backend.attend_selected(queries, chosen, heads.queries, heads.scale, sinks=sinks)
            # The values were turned along with the keys.
            return backend.linear_heads(backend.rotate(mixed, angles, replace(end, inverse=True)), outputs)

        return mix


def _end(dim: int, rope: Rope) -> Rotary:
    return Rotary(dim, dim - 2 * len(rope.frequencies), interleaved=True)
