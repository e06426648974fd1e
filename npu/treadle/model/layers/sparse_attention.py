"""DeepSeek's sparse attention: latent attention over only the tokens that a small indexer ranks highest."""

from collections.abc import Callable
from dataclasses import dataclass

from treadle.backends.operands import Rotary, Rows, Selection, TokenSpec
from treadle.model.layers.kind import Builder, Declared, Forward, Transform
from treadle.model.layers.latent_attention import LatentAttention
from treadle.model.layers.norm import LayerNorm, build_norm
from treadle.model.parameters import MatrixSpec


@dataclass(frozen=True, kw_only=True)
class Indexer(Declared):
    """Its scores are only ranked, so the constants that scale them all are left out."""

    count: int
    """Of the tokens that a query keeps."""
    rotary: Rotary
    query: MatrixSpec
    """From the compressed query."""
    key: MatrixSpec
    key_norm: LayerNorm
    head_weights: MatrixSpec

    def state(self) -> TokenSpec:
        return TokenSpec(self.rotary.dim)

    def build(self, builder: Builder, rope: int) -> Callable[[Forward, Rows, Rows], Rows]:
        backend, norm = builder.backend, build_norm(builder, self.key_norm)
        backend.require("select_tokens")
        query, key, weights = map(builder.load.matrix, (self.query, self.key, self.head_weights))
        cache, count = backend.cache(self.state()), min(self.count, backend.limits.context)

        def select(forward: Forward, x: Rows, compressed: Rows) -> Rows:
            batch, angles = forward.batch, forward.angles[rope]
            backend.write_tokens(batch, backend.rotate(norm(backend.linear(x, key)), angles, self.rotary), cache)
            queries = backend.rotate(backend.linear(compressed, query), angles, self.rotary)
            return backend.select_tokens(batch, queries, backend.linear(x, weights), cache, count)

        return select


@dataclass(frozen=True, kw_only=True)
class SparseAttention(LatentAttention):
    indexer: Indexer | None
    """Without one, it takes the choice of the last layer that has one."""

    def state(self) -> list[TokenSpec]:
        return [TokenSpec(self.latent.outputs), *([self.indexer.state()] if self.indexer else [])]

    def lends(self) -> str | None:
        return "selection" if self.indexer else None

    def borrows(self) -> str | None:
        return None if self.indexer else "selection"

    def build(self, builder: Builder) -> Transform:
        assert self.query_compression
        backend, load, heads, rope = builder.backend, builder.load, self.heads, builder.rope(self.rope)
        backend.require("norm_groups", "rotate", "write_tokens", "attend_selected")
        compress, query_norm = load.matrix(self.query_compression[0]), load.norm(self.query_compression[1])
        query, latent, norm = load.matrix(self.query), load.matrix(self.latent), load.norm(self.latent_norm, 1)
        to_latent, to_value = load.matrix(self.query_to_latent), load.matrix(self.latent_to_value)
        select, cache = self.indexer and self.indexer.build(builder, rope), backend.cache(self.state()[0])
        dims = self.query.outputs // heads.queries, self.latent.outputs
        query_end, key_end = (Rotary(dim, dim - heads.rotary_dim, heads.interleaved) for dim in dims)

        def mix(forward: Forward, x: Rows) -> Rows:
            angles, compressed = forward.angles[rope], backend.rms_norm(backend.linear(x, compress), query_norm)
            keys = backend.rotate(backend.norm_groups(backend.linear(x, latent), norm), angles, key_end)
            backend.write_tokens(forward.batch, keys, cache)
            if select:
                forward.selected = select(forward, x, compressed)
            assert forward.selected is not None
            queries = backend.rotate(backend.linear(compressed, query), angles, query_end)
            absorbed, chosen = backend.linear_heads(queries, to_latent), [Selection(forward.selected, cache)]
            mixed = backend.attend_selected(absorbed, chosen, heads.queries, heads.scale, ends=queries)
            return backend.linear_heads(mixed, to_value)

        return mix
