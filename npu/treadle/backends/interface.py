"""What a backend offers a model."""

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from treadle.quant.int4 import Int4Weight
from treadle.quant.int8 import Int8Weight
from treadle.step import Limits, RunStep

# Each backend has its own form of these. A model only passes them on.
Batch: TypeAlias = Any
"""A `Step`, where the device can read it."""
Rows: TypeAlias = Any
"""Activations, `[tokens, width]`."""
Cache: TypeAlias = Any
"""One layer's pages."""
Table: TypeAlias = Any
"""An embedding: what `Backend.table` returns or, under `Formats.int4`, an int8 `Matrix`."""

RowsFunction = Callable[..., Sequence[torch.Tensor]]
Branch = Callable[[Rows, Rows | None], Rows]
"""From rows and a residual, the residual plus an update."""

Gate = Literal["silu", "gelu"]


@dataclass(frozen=True)
class Formats:
    int8: bool
    """Whether matrices are quantised."""
    dtype: torch.dtype
    """Of the matrices that are not, and of the reference backend's activations."""
    cache: torch.dtype
    int4: bool = False
    """With `int8`, narrows every quantised matrix to int4 but the head. The embedding then becomes int8."""


@dataclass(frozen=True)
class Projection:
    """A linear layer as a checkpoint holds it."""

    weight: torch.Tensor | Int8Weight | Int4Weight
    """`[outputs, inputs]`"""
    bias: torch.Tensor | None = None
    keeps_int8: bool = False
    """Under `Formats.int4`."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One or more matrices of the same shape, each joined from projections of one input."""

    inputs: int
    outputs: tuple[int, ...]
    """Of each projection. They come out side by side, unless there is a gate."""
    count: int = 1
    """Of matrices: one for each expert, or for each head."""
    gate: Gate | None = None
    """Makes two projections give `gate(first) * second`. GELU is its tanh form."""
    scale: float = 1.0
    """Multiplies the product and the bias."""
    exact: bool = False
    """Keeps the checkpoint's own numbers, whatever the formats."""

    @property
    def width(self) -> int:
        return self.outputs[0] if self.gate else sum(self.outputs)


@dataclass(frozen=True)
class Matrix:
    layout: Layout
    tensors: dict[str, torch.Tensor]
    """In the backend's own arrangement. An engine stores them as they are."""


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int
    scale: float
    """Multiplies the scores."""
    window: int = 0
    """How many of the latest tokens a query sees, itself included; 0 is all."""
    soft_cap: float = 0.0
    """Scores become `soft_cap * tanh(score / soft_cap)`; 0 is no cap."""


@dataclass(frozen=True)
class LatentHeads:
    """Heads that share one cached key: a latent of `rank` values, which is also the value, and a rotary end."""

    queries: int
    rank: int
    rotary_dim: int
    scale: float
    interleaved: bool
    """Whether RoPE pairs neighbours, and not the two halves."""


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    eps: float


@dataclass(frozen=True, kw_only=True)
class Routing:
    chosen: int
    """Experts for each token."""
    sigmoid: bool = False
    """Whether the scores are sigmoids, and not a softmax."""
    groups: int = 1
    kept_groups: int = 1
    """Experts come only from the groups whose two best have the largest sums."""
    normalize: bool
    """Whether the chosen scores are divided by their sum."""
    scale: float = 1.0


@dataclass(frozen=True)
class Choices:
    """Each token's experts, as `[tokens, chosen]`."""

    weights: Rows
    """float32"""
    experts: Rows
    """int32"""


@dataclass(frozen=True)
class Room:
    """What rows that do not exist yet will need."""

    most_rows: int
    width: int
    dtype: torch.dtype = torch.float32
    """On a backend that sets memory aside, whose activations are float32."""


class Backend(abc.ABC):
    """Fused operators and their storage. A `residual` is added to the result, and may be overwritten.

    A step has a token or more, but from `output_rows` or `apply` on, an operator may be given no rows.
    """

    description: str
    """The device and kernels, for the user."""
    is_tuned = False

    def __init__(self, formats: Formats, limits: Limits) -> None:
        self.formats = formats
        self.limits = limits

    # Loading

    @abc.abstractmethod
    def vector(self, values: torch.Tensor) -> torch.Tensor:
        """Keeps a small float32 tensor on the device."""

    @abc.abstractmethod
    def table(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Keeps `[vocabulary, width]` for `embed`."""

    @abc.abstractmethod
    def matrix(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        """`stack` gives each matrix's projections. They are quantised only as the backend would make them so."""

    @abc.abstractmethod
    def cache(self, heads: Heads | LatentHeads) -> Cache: ...

    @abc.abstractmethod
    def prepare(self, forward: Callable[[Batch], Rows]) -> RunStep:
        """Makes a model's forward function ready to run. It may be called once to record it, and never again."""

    # Operators

    @abc.abstractmethod
    def embed(self, batch: Batch, table: Table, scale: float = 1.0) -> Rows: ...

    @abc.abstractmethod
    def rms_norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows: ...

    @abc.abstractmethod
    def linear(self, x: Rows, matrix: Matrix, residual: Rows | None = None) -> Rows: ...

    @abc.abstractmethod
    def linear_heads(self, x: Rows, matrix: Matrix) -> Rows:
        """Cuts a row into one head for each matrix, and multiplies each head's first values by its own."""

    @abc.abstractmethod
    def route(self, logits: Rows, routing: Routing, choice_bias: torch.Tensor | None) -> Choices:
        """`choice_bias` is added to the scores for choosing, and not for weighting."""

    @abc.abstractmethod
    def experts(self, x: Rows, choices: Choices, gated: Matrix, down: Matrix, residual: Rows | None = None) -> Rows:
        """The weighted sum of the answers of each token's chosen experts."""

    @abc.abstractmethod
    def rope_angles(self, batch: Batch, frequencies: torch.Tensor, magnitude: float) -> Rows:
        """Each token's cosines and sines, for attention."""

    @abc.abstractmethod
    def attention(
        self, batch: Batch, qkv: Rows, angles: Rows, heads: Heads, cache: Cache, norms: tuple[Norm, Norm] | None = None
    ) -> Rows:
        """Norms queries and keys, turns them, caches keys and values, and attends. `qkv` may be overwritten."""

    @abc.abstractmethod
    def latent_attention(
        self,
        batch: Batch,
        queries: Rows,
        absorbed: Rows,
        latents: Rows,
        angles: Rows,
        heads: LatentHeads,
        cache: Cache,
        norm: Norm,
    ) -> Rows:
        """Returns each head's mix of the normed latents. Its query is `absorbed`, then the turned end of `queries`."""

    @abc.abstractmethod
    def output_rows(self, batch: Batch, x: Rows) -> Rows:
        """Keeps the tokens whose logits are wanted."""

    # Plain torch between operators, which is how ranks exchange rows. These two suit a backend whose rows are tensors.

    def token_ids(self, batch: Batch) -> Rows:
        """Integers, `[tokens, 1]`."""
        return batch.token_ids[:, None]

    def apply(self, function: RowsFunction, inputs: Sequence[Rows], rooms: Sequence[Room]) -> Sequence[Rows]:
        """Calls `function` in each step on the inputs' tensors. It returns a tensor for each room."""
        return function(*inputs)

    # Hints, for a device that can do two things at once.

    def prefetch(self, matrix: Matrix, after: Rows) -> None:  # noqa: B027
        """Says that `matrix` will be needed soon after `after` is made."""

    def branches(self, x: Rows, main: Branch, side: Branch, residual: Rows | None) -> Rows:
        """Adds two updates, neither of which needs the other."""
        return side(x, main(x, residual))
