"""A model, described in layer kinds and the checkpoint's names. A family makes one from config.json."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from treadle.backends.operands import CacheSpec, Heads
from treadle.distributed.plan import share
from treadle.model.layers.hyper_connection import HyperConnection
from treadle.model.layers.kind import Declared, FeedForward, Mixer, NoFeedForward, Shard, Stage
from treadle.model.layers.norm import AnyNorm
from treadle.model.layers.pooling import Pooling
from treadle.model.parameters import MatrixSpec, NormSpec, Parameter
from treadle_common.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Layer(Declared):
    mixer_norm: AnyNorm | None = None
    mixer: Mixer | None = None
    feed_forward_norm: AnyNorm | None = None
    feed_forward: FeedForward = field(default_factory=NoFeedForward)
    output_norms: tuple[NormSpec, NormSpec] | None = None
    """For what the mixer, and what the feed-forward, add to the residual."""
    post_norm: bool = False
    """Moves the first two norms from before their block to after its sum with the residual."""
    hyper_connections: tuple[HyperConnection, HyperConnection] | None = None
    """The mixer's and the feed-forward's, in place of a sum with the residual."""
    epilogue: Stage | None = None

    def state(self) -> Sequence[CacheSpec]:
        return self.mixer.state() if self.mixer else ()

    def shard(self, shard: Shard) -> Self:
        mixer = self.mixer.shard(shard) if self.mixer and shard.plan.attn_tp_size > 1 else self.mixer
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
    prologue: Stage | None = None
    layers: Sequence[Layer]
    final_norm: AnyNorm | None
    logit_cap: float = 0.0
    """As `Heads.soft_cap`."""
    predictor: Predictor | None = None
    pooling: Pooling | None = None
    """Of an embedding or reranking model. It takes the place of the head, which is then not read."""

    @property
    def vocabulary(self) -> int:
        return self.embedding.first.linear.shape[0]

    @property
    def width(self) -> int:
        return self.embedding.inputs

    @property
    def all_layers(self) -> list[Layer]:
        return [*self.layers, *([self.predictor.layer] if self.predictor else [])]

    @property
    def is_encoder(self) -> bool:
        """Whether its tokens see both ways."""
        return any(
            isinstance(each, Heads) and not each.is_causal for layer in self.layers[:1] for each in layer.state()
        )

    def weights(self) -> Iterator[Parameter]:
        weights = super().weights()
        if self.pooling:
            next(weights)  # The head comes first.
        return weights

    def state(self) -> list[CacheSpec]:
        """An encoder's layers take turns with one cache."""
        caches = [cache for layer in self.all_layers for cache in layer.state()]
        return list(dict.fromkeys(caches)) if self.is_encoder else caches

    def shard(self, shard: Shard) -> Self:
        if self.pooling and shard.plan.world_size > 1:
            raise UserError("an embedding or reranking model runs on one rank, so world_size must be 1")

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
