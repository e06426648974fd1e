"""A model, described in layer kinds and the checkpoint's names. A family makes one from config.json."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from treadle.backends.operands import CacheSpec
from treadle.distributed.plan import share
from treadle.model.layers.kind import Declared, FeedForward, Mixer, Shard
from treadle.model.parameters import MatrixSpec, NormSpec
from treadle_common.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Layer(Declared):
    mixer_norm: NormSpec
    mixer: Mixer
    feed_forward_norm: NormSpec
    feed_forward: FeedForward
    output_norms: tuple[NormSpec, NormSpec] | None = None
    """For what the mixer, and what the feed-forward, add to the residual."""

    def shard(self, shard: Shard) -> Self:
        mixer = self.mixer if shard.plan.attn_tp_size == 1 else self.mixer.shard(shard)
        return replace(self, mixer=mixer, feed_forward=self.feed_forward.shard(shard))


@dataclass(frozen=True, kw_only=True)
class Predictor(Declared):
    """A multi-token prediction (MTP) layer. It shares the model's embedding and head."""

    embedding_norm: NormSpec
    hidden_norm: NormSpec
    projection: MatrixSpec
    layer: Layer
    final_norm: NormSpec

    def shard(self, shard: Shard) -> Self:
        return replace(self, layer=self.layer.shard(shard))


@dataclass(frozen=True, kw_only=True)
class Spec(Declared):
    context: int
    head: MatrixSpec
    embedding: MatrixSpec
    embedding_scale: float = 1.0
    layers: Sequence[Layer]
    final_norm: NormSpec
    logit_cap: float = 0.0
    """As `Heads.soft_cap`."""
    predictor: Predictor | None = None

    @property
    def vocabulary(self) -> int:
        return self.embedding.first.linear.shape[0]

    @property
    def width(self) -> int:
        return self.embedding.inputs

    @property
    def all_layers(self) -> list[Layer]:
        return [*self.layers, *([self.predictor.layer] if self.predictor else [])]

    def state(self) -> list[CacheSpec]:
        return [cache for layer in self.all_layers for cache in layer.mixer.state()]

    def shard(self, shard: Shard) -> Self:
        def words(matrix: MatrixSpec, size: int) -> MatrixSpec:
            if self.vocabulary < size:
                raise UserError(f"embed_tp_size and lmhead_tp_size must be at most the vocabulary of {self.vocabulary}")
            return matrix if size == 1 else matrix.rows(share(self.vocabulary, size, shard.rank))

        return replace(
            self,
            head=words(self.head, shard.plan.lmhead_tp_size),
            embedding=words(self.embedding, shard.plan.embed_tp_size),
            layers=[layer.shard(shard) for layer in self.layers],
            predictor=self.predictor and self.predictor.shard(shard),
        )
