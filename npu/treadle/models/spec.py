"""A model, described in the decoder's terms and the checkpoint's names. A family makes one from config.json."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from treadle.backends.interface import Gate, Heads, LatentHeads, Layout, Routing
from treadle.models.rope import Rope


@dataclass(frozen=True)
class Linear:
    """The tensors `<name>.weight`, which is `[..., outputs, inputs]`, and perhaps `<name>.bias`."""

    name: str
    shape: tuple[int, ...]
    bias: bool = False


@dataclass(frozen=True)
class Part:
    """Some of a `Linear`: one of the projections that it holds, or a rank's slice."""

    linear: Linear
    rows: slice
    expert: int | None = None
    transposed: bool = False
    columns: slice | None = None
    has_bias: bool = True
    """If not, a bias that the `Linear` has counts as zeros."""

    @property
    def shape(self) -> tuple[int, ...]:
        columns = self.columns or slice(0, self.linear.shape[-1])
        shape = (self.rows.stop - self.rows.start, columns.stop - columns.start)
        return shape[::-1] if self.transposed else shape


@dataclass(frozen=True)
class MatrixSpec:
    stack: Sequence[Sequence[Linear | Part]]
    """For each matrix, its projections. `Layout` explains these and the other fields."""
    gate: Gate | None = None
    scale: float = 1.0
    exact: bool = False
    padding: tuple[int, int] = (0, 0)
    """How many zeros go before and after its input."""

    @property
    def layout(self) -> Layout:
        return Layout(
            inputs=self.stack[0][0].shape[1],
            outputs=tuple(part.shape[0] for part in self.stack[0]),
            count=len(self.stack),
            gate=self.gate,
            scale=self.scale,
            exact=self.exact,
        )

    @property
    def size(self) -> int:
        """How many weights it has."""
        return len(self.stack) * sum(part.shape[0] * part.shape[1] for part in self.stack[0])


@dataclass(frozen=True)
class VectorSpec:
    name: str
    size: int


@dataclass(frozen=True)
class NormSpec(VectorSpec):
    eps: float


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: Heads
    qkv: MatrixSpec
    output: MatrixSpec
    head_norms: tuple[NormSpec, NormSpec] | None = None
    """For each query head, and each key head."""

    @property
    def cached_values(self) -> int:
        return 2 * self.heads.kv * self.heads.dim


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    heads: LatentHeads
    query_compression: tuple[MatrixSpec, NormSpec] | None
    query: MatrixSpec
    latent: MatrixSpec
    latent_norm: NormSpec
    query_to_latent: MatrixSpec
    """Each head's key projection, transposed, so that it applies to the query and keys need never be expanded."""
    latent_to_value: MatrixSpec
    output: MatrixSpec

    @property
    def cached_values(self) -> int:
        return self.heads.rank + self.heads.rotary_dim


@dataclass(frozen=True, kw_only=True)
class FeedForwardSpec:
    gated: MatrixSpec
    down: MatrixSpec


@dataclass(frozen=True, kw_only=True)
class MixtureSpec:
    routing: Routing
    router: MatrixSpec
    experts: FeedForwardSpec
    choice_bias: VectorSpec | None = None
    shared: FeedForwardSpec | None = None


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    attention_norm: NormSpec
    attention: AttentionSpec | LatentAttentionSpec
    feed_forward_norm: NormSpec
    feed_forward: FeedForwardSpec | MixtureSpec
    output_norms: tuple[NormSpec, NormSpec] | None = None
    """For what the attention, and what the feed-forward, add to the residual."""


@dataclass(frozen=True, kw_only=True)
class PredictorSpec:
    """A multi-token prediction (MTP) layer. It shares the model's embedding and head."""

    embedding_norm: NormSpec
    hidden_norm: NormSpec
    projection: MatrixSpec
    layer: LayerSpec
    final_norm: NormSpec


@dataclass(frozen=True, kw_only=True)
class Spec:
    context: int
    rope: Rope
    head: MatrixSpec
    embedding: Linear
    embedding_rows: slice | None = None
    """A rank's slice of the vocabulary."""
    embedding_scale: float = 1.0
    layers: Sequence[LayerSpec]
    final_norm: NormSpec
    predictor: PredictorSpec | None = None

    @property
    def width(self) -> int:
        return self.embedding.shape[1]

    @property
    def all_layers(self) -> list[LayerSpec]:
        """With the MTP layer, if there is one."""
        return [*self.layers, *([self.predictor.layer] if self.predictor else [])]

    @property
    def cached_values(self) -> int:
        """For each token."""
        return sum(layer.attention.cached_values for layer in self.all_layers)

    @property
    def vocabulary(self) -> int:
        return self.embedding.shape[0]

    def weights(self) -> Iterator[MatrixSpec | VectorSpec]:
        """All but the embedding."""
        return _weights((self.head, *self.layers, self.final_norm, self.predictor))

    def idle_weights(self) -> int:
        """How many belong to the experts that a token does not choose."""
        mixtures = (layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MixtureSpec))
        return sum(
            matrix.size - matrix.size // len(matrix.stack) * mixture.routing.chosen
            for mixture in mixtures
            for matrix in (mixture.experts.gated, mixture.experts.down)
        )


def _weights(part: object) -> Iterator[MatrixSpec | VectorSpec]:
    if isinstance(part, MatrixSpec | VectorSpec):
        yield part
    elif isinstance(part, tuple) or dataclasses.is_dataclass(part):
        for inner in part if isinstance(part, tuple) else vars(part).values():
            yield from _weights(inner)
