"""What the operators take."""

import math
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from treadle.backends.step import PAGE_SIZE, Paged, Recurrent, State, Step
from treadle.weights.formats import Format, Weight

Gate = Literal["silu", "gelu"]


class Rows(Protocol):
    """Activations, `[tokens, width]`, in the backend's own form. A model only passes them on."""

    @property
    def shape(self) -> tuple[int, ...]:
        """A backend that sets memory aside counts the rows that it has room for."""


@dataclass(frozen=True)
class RowsSpec:
    """What rows that do not exist yet will need, on a backend that sets memory aside."""

    most_rows: int
    width: int
    dtype: torch.dtype = torch.float32


@dataclass
class Batch:
    """A step, where the device can read it. Each backend adds its own fields."""

    step: Step
    """For operators in plain torch. In a graph it is empty."""


@dataclass(frozen=True)
class Projection:
    """A linear layer as a checkpoint holds it."""

    weight: Weight
    """`[outputs, inputs]`, in floats or else in its matrix's format."""
    bias: Tensor | None = None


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
    """Keeps the checkpoint's own numbers, whatever the dtype."""
    format: Format | None = None
    """None is floats."""

    @property
    def width(self) -> int:
        return self.outputs[0] if self.gate else sum(self.outputs)


@dataclass(frozen=True)
class Matrix:
    layout: Layout
    tensors: dict[str, Tensor]
    """In the backend's own arrangement. An engine stores them as they are."""


Table = Tensor | Matrix
"""An embedding, in floats or quantised."""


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

    @property
    def state(self) -> State:
        return Paged(self.window)

    def block_bytes(self, dtype: torch.dtype) -> int:
        return PAGE_SIZE * 2 * self.kv * self.dim * dtype.itemsize


@dataclass(frozen=True)
class LatentHeads:
    """Heads that share one cached key: a latent of `rank` values, which is also the value, and a rotary end."""

    queries: int
    rank: int
    rotary_dim: int
    scale: float
    interleaved: bool
    """Whether RoPE pairs neighbours, and not the two halves."""
    kv, window, soft_cap, state = 1, 0, 0.0, Paged()

    def block_bytes(self, dtype: torch.dtype) -> int:
        return PAGE_SIZE * (self.rank + self.rotary_dim) * dtype.itemsize


@dataclass(frozen=True)
class SlotSpec:
    """A recurrent state. It is float32 whatever the cache's type, since its errors would add up."""

    shape: tuple[int, ...]
    state = Recurrent()

    def block_bytes(self, dtype: torch.dtype) -> int:
        return 4 * math.prod(self.shape)


CacheSpec = Heads | LatentHeads | SlotSpec
S = TypeVar("S", bound=CacheSpec, covariant=True)


@dataclass(frozen=True)
class Cache(Generic[S]):
    """One layer's blocks."""

    spec: S
    group: int
    """Which of a step's tables is for it."""
    tensors: tuple[Tensor, ...]
    """Pages are in the backend's own arrangement, and slots are one `[slots, *shape]`."""


@dataclass(frozen=True)
class Decay:
    """A head's state fades by `exp(rate * softplus(input + bias))` at each token. Both are `[heads]`."""

    rate: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Norm:
    weight: Tensor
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


R = TypeVar("R", bound=Rows)


@dataclass(frozen=True)
class Choices(Generic[R]):
    """Each token's experts, as float32 and int32 `[tokens, chosen]`."""

    weights: R
    experts: R


@dataclass(frozen=True)
class Angles(Generic[R]):
    rows: R
    """Each token's cosines and then its sines, for as many of a head's first values as RoPE turns."""
