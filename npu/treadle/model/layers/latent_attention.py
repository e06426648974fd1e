"""Attention among the latents themselves, in prefill as in decode, so that both add in the same order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from treadle.backends.operands import CacheSpec, LatentHeads, Rows
from treadle.model.layers.kind import Builder, Forward, Mixer, Shard, Transform
from treadle.model.parameters import MatrixSpec, NormSpec, times
from treadle.model.rope import Rope


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    heads: LatentHeads
    rope: Rope
    query_compression: tuple[MatrixSpec, NormSpec] | None
    query: MatrixSpec
    latent: MatrixSpec
    latent_norm: NormSpec
    query_to_latent: MatrixSpec
    """Each head's key projection, transposed, so that it applies to the query and keys need never be expanded."""
    latent_to_value: MatrixSpec

    def state(self) -> Sequence[CacheSpec]:
        return [self.heads]

    def shard(self, shard: Shard) -> Self:
        own = shard.heads(total := self.heads.queries)
        return replace(
            self,
            heads=replace(self.heads, queries=own.stop - own.start),
            query=self.query.rows(times(own, self.query.first.shape[0] // total)),
            query_to_latent=replace(self.query_to_latent, stack=self.query_to_latent.stack[own]),
            latent_to_value=replace(self.latent_to_value, stack=self.latent_to_value.stack[own]),
            output=shard.output(self.output, total),
        )

    def build(self, builder: Builder) -> Transform:
        backend, load, rope, pair = builder.backend, builder.load, builder.rope(self.rope), self.query_compression
        compression = pair and (load.matrix(pair[0]), load.norm(pair[1]))
        query, latent, norm = load.matrix(self.query), load.matrix(self.latent), load.norm(self.latent_norm)
        to_latent, to_value = load.matrix(self.query_to_latent), load.matrix(self.latent_to_value)
        cache = backend.cache(self.heads)

        def mix(forward: Forward, x: Rows) -> Rows:
            batch, angles, latents = forward.batch, forward.angles[rope], backend.linear(x, latent)
            if compression:
                x = backend.rms_norm(backend.linear(x, compression[0]), compression[1])
            queries = backend.linear(x, query)
            absorbed = backend.linear_heads(queries, to_latent)
            queries = backend.write_latent_cache(batch, queries, absorbed, latents, angles, cache, norm)
            return backend.linear_heads(backend.attend(batch, queries, cache)[0], to_value)

        return mix
