"""What the operators take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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

    def view(self, derive: Callable[[Step], Step]) -> "Batch":
        """For `attend`, the same rows at the positions and with the tables that `derive` gives. A graph has none."""
        raise NotImplementedError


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
    sections: "tuple[Matrix, ...]" = field(default=(), kw_only=True)
    """In place of tensors, if its projections differ in format: matrices whose outputs lie side by side."""
    adapters: dict[str, Tensor] = field(default_factory=dict, kw_only=True)
    """A `LowRank`, in the backend's own arrangement."""


@dataclass(frozen=True)
class LowRank:
    """What each LoRA adapter adds to a matrix's scaled product. Zeros pad those of a lower rank."""

    down: Tensor
    """`[adapters, layers, rank, inputs]`"""
    ups: Sequence[Tensor]
    """`[adapters, outputs, rank]` for each projection."""
    layers: Sequence[int]
    """The one of `down` that each projection follows."""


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
    needs_lse: bool = False
    """Whether `attend` will be asked for the log-sum-exp."""
    is_causal: bool = True
    """If not, a query sees all of its chunk, which is a whole sequence."""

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
    kv, window, soft_cap, is_causal, state = 1, 0, 0.0, True, Paged()

    def block_bytes(self, dtype: torch.dtype) -> int:
        return PAGE_SIZE * (self.rank + self.rotary_dim) * dtype.itemsize


@dataclass(frozen=True)
class SlotSpec:
    """A recurrent state. It is float32 whatever the cache's type, since its errors would add up."""

    shape: tuple[int, ...]
    state = Recurrent()

    def block_bytes(self, dtype: torch.dtype) -> int:
        return 4 * math.prod(self.shape)


@dataclass(frozen=True)
class TokenSpec:
    """Rows of floats, for operators that pick single tokens. They are `[places, width]` on any backend."""

    width: int
    window: int = 0
    stride: int = 1
    """There is a row for each run of this many tokens. It lies in the page of the run's last token."""

    @property
    def state(self) -> State:
        return Paged(self.window)

    @property
    def page_rows(self) -> int:
        return -(-PAGE_SIZE // self.stride)

    @staticmethod
    def held_as(dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype.is_floating_point else torch.float16

    def block_bytes(self, dtype: torch.dtype) -> int:
        return self.page_rows * self.width * self.held_as(dtype).itemsize


OwnCacheSpec = Heads | LatentHeads | SlotSpec
"""Those that a backend arranges as it likes."""
CacheSpec = OwnCacheSpec | TokenSpec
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
    """A head's state fades by `exp(rate * softplus(input + bias))` at each token."""

    rate: Tensor
    """`[heads]`"""
    bias: Tensor
    """One for each input."""


@dataclass(frozen=True)
class Scan:
    """Mamba-2's constants. The softplus of `decay` is a time step, which is kept within `limits`."""

    decay: Decay
    skip: Tensor
    """`[heads]`, how much of the input goes straight to the output."""
    limits: tuple[float, float]


@dataclass(frozen=True)
class Activation:
    """One that no product applies by itself. The SwiGLUs read a row's first half as gates for its second."""

    kind: Literal["gelu_erf", "gelu_tanh", "relu2", "swiglu_clamped", "swiglu_clamped_after", "swiglu_oai"]
    limit: float = 0.0
    """Where a SwiGLU clamps its values, and its gates before the SiLU or after it."""
    alpha: float = 1.0
    """Multiplies the input of `swiglu_oai`'s sigmoid."""

    def width(self, inputs: int) -> int:
        return inputs // 2 if self.kind.startswith("swiglu") else inputs


@dataclass(frozen=True)
class Rotary:
    """Where RoPE turns each head of `dim` values."""

    dim: int
    start: int = 0
    interleaved: bool = False
    """Whether it pairs neighbours, and not the two halves."""
    inverse: bool = False


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float


@dataclass(frozen=True)
class Compression:
    """How a run of tokens becomes one key: a softmax of their gates, for each column, mixes their values."""

    bias: Tensor
    """Of the gates, `[stride, columns]`. With twice the key's columns, the first half serves the next run's key."""
    norm: Norm
    frequencies: Tensor
    magnitude: float
    """With these two, RoPE turns the key's end, in neighbouring pairs, to the run's first position."""


@dataclass(frozen=True)
class Streams:
    """A hyper-connection, between a block and `count` residual streams that lie side by side in a row.

    A token's mixes are `count` to read them by, `count` to write them by, and a square one to stir them by.
    """

    count: int
    scales: Tensor
    biases: Tensor
    """One of both for each of the mixes."""
    eps: float
    iterations: int
    """Of Sinkhorn's, which bring the square's rows and columns to a sum of 1."""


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


@dataclass(frozen=True)
class Selection(Generic[R]):
    """Each token's keys, as int32 places in a cache, in order and then -1."""

    places: R
    cache: Cache[TokenSpec]
