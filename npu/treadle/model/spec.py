"""A model, described in layer kinds and the checkpoint's names. A family makes one from config.json."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from treadle.backends.operands import CacheSpec, Heads
from treadle.backends.step import State
from treadle.distributed import context_parallel, kv_parallel
from treadle.distributed.pipeline import stage_layers
from treadle.distributed.plan import holds_experts_only, share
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
        mixer, plan = self.mixer, shard.plan
        if mixer and plan.attn_tp_size > 1:
            mixer = mixer.shard(shard)
        elif mixer and plan.o_proj_tp_size > 1:
            if (inputs := mixer.output.inputs) < plan.o_proj_tp_size:
                raise UserError(f"o_proj_tp_size must be at most the {inputs} inputs of the output projection")
            mixer = replace(
                mixer, output=shard.output(mixer.output, inputs, share(inputs, plan.o_proj_tp_size, shard.rank))
            )
        return replace(self, mixer=mixer, feed_forward=self.feed_forward.shard(shard))

    def without_experts(self) -> Self:
        return replace(self, feed_forward=self.feed_forward.parted()[0])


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

    # What a rank that holds only some of the modules has to know.
    begins: bool = True
    """Whether it embeds the tokens."""
    ends: bool = True
    """Whether it holds the final norm and the head."""
    all_states: Sequence[State] = ()
    """Of the whole model, since a step has the same tables on every rank."""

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

    @property
    def has_head(self) -> bool:
        return self.ends and not self.pooling

    @property
    def has_embedding(self) -> bool:
        return self.begins or self.predictor is not None

    @property
    def has_experts(self) -> bool:
        return any(layer.feed_forward.expert_weights() for layer in self.all_layers)

    def weights(self) -> Iterator[Parameter]:
        weights = super().weights()
        yield from [next(weights)] * self.has_head
        yield from [next(weights)] * self.has_embedding
        yield from weights

    def state(self) -> list[CacheSpec]:
        """An encoder's layers take turns with one cache."""
        caches = [cache for layer in self.all_layers for cache in layer.state()]
        return list(dict.fromkeys(caches)) if self.is_encoder else caches

    def shard(self, shard: Shard) -> Self:
        return self.modules_of(shard).sliced(shard)

    def modules_of(self, shard: Shard) -> Self:
        """Those that a rank has some of. A plan that the model cannot follow is refused."""
        plan = shard.plan
        if self.pooling and plan.world_size > 1:
            raise UserError("an embedding or reranking model runs on one rank, so world_size must be 1")
        if plan.cp_size > 1:
            context_parallel.check_caches(self.state())
        if plan.kvp_size > 1:
            kv_parallel.check_caches(self.state())
        if plan.enable_afd:
            return self._half(holds_experts_only(plan, shard.rank))
        return self._stage(plan.pp_size, shard.rank // plan.module_ranks) if plan.pp_size > 1 else self

    def emptied(self) -> Self:
        """For a rank that holds none of it."""
        states = [cache.state for cache in self.state()]
        bare = replace(self, prologue=None, layers=[], final_norm=None, predictor=None)
        return replace(bare, begins=False, ends=False, all_states=states)

    def _half(self, of_experts: bool) -> Self:
        """That of the experts has a layer for each of the model's, and then one for its MTP layer."""
        if not self.has_experts:
            raise UserError("enable_afd gives half the ranks to the experts, and this model has none")
        if of_experts:
            layers = [Layer(feed_forward=layer.feed_forward.parted()[1]) for layer in self.all_layers]
            return replace(self.emptied(), layers=layers)
        predictor = self.predictor and replace(self.predictor, layer=self.predictor.layer.without_experts())
        return replace(self, layers=[layer.without_experts() for layer in self.layers], predictor=predictor)

    def _stage(self, stages: int, stage: int) -> Self:
        tied, lenders = set[int](), dict[Hashable, int]()
        for index, layer in enumerate(self.layers):
            for part in filter(None, (layer.mixer, layer.feed_forward, layer.epilogue)):
                if part.borrows():  # What no layer lends comes from the prologue.
                    tied.update(range(lenders.get(part.borrows(), 0) + 1, index + 1))
                lenders[part.lends()] = index
        own = replace(self.emptied(), layers=self.layers[stage_layers(len(self.layers), tied, stages, stage)])
        if stage == stages - 1:
            own = replace(own, ends=True, final_norm=self.final_norm, predictor=self.predictor)
        own = replace(own, begins=not stage)
        return replace(own, prologue=self.prologue) if own.has_embedding else own

    def sliced(self, shard: Shard) -> Self:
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
