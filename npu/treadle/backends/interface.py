"""What a backend offers a model."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor

from treadle.backends import defaults
from treadle.backends.operands import (
    Angles,
    Batch,
    Cache,
    CacheSpec,
    Choices,
    Decay,
    Heads,
    LatentHeads,
    Layout,
    Matrix,
    Norm,
    Projection,
    R,
    Routing,
    Rows,
    RowsSpec,
    SlotSpec,
    Table,
)
from treadle.backends.step import Limits, RunStep

B = TypeVar("B", bound=Batch)
C = TypeVar("C", bound=CacheSpec)
RowsFunction = Callable[..., Sequence[Tensor]]
Branch = Callable[[R, R | None], R]
"""From rows and a residual, the residual plus an update."""


@dataclass(frozen=True)
class Setup:
    """What any backend is made from."""

    limits: Limits
    dtype: torch.dtype = torch.float32
    """Of the matrices that are not quantised, and of rows that are tensors."""
    cache_dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")
    threads: int = 1
    exe_mode: str = "replay"
    switches: Mapping[str, object] = field(default_factory=dict)
    """A recipe's, under their own names."""


class Backend(abc.ABC, Generic[R, B]):
    """Operators and their storage. A `residual` is added to the result, and may be overwritten.

    A step has a token or more, but from `output_rows` or `apply` on, an operator may be given no rows.
    """

    description: str
    """The device and kernels, for the user."""
    is_tuned = False
    """Whether its kernels have been timed, and shaped by that."""

    def __init__(self, setup: Setup) -> None:
        self.limits, self.dtype, self.cache_dtype = setup.limits, setup.dtype, setup.cache_dtype
        self.device = setup.device
        self.fallbacks: set[str] = set()
        """The operators that a model needs and this backend lacks."""

    # Loading

    def vector(self, values: Tensor) -> Tensor:
        """Keeps a small float32 tensor on the device."""
        return values.to(self.device, torch.float32, copy=True).contiguous()

    def table(self, embeddings: Tensor) -> Tensor:
        """Keeps `[vocabulary, width]` for `embed`. On a CPU it stays in its file, and only rows in use take memory."""
        return embeddings.to(self.device)

    @abc.abstractmethod
    def matrix(self, layout: Layout, stack: Iterable[Sequence[Projection]]) -> Matrix:
        """`stack` gives each matrix's projections."""

    def cache(self, spec: C) -> Cache[C]:
        blocks = self.limits.blocks
        return Cache(spec, list(blocks).index(spec.state), self._blocks(spec, blocks[spec.state] + 1))

    @abc.abstractmethod
    def _blocks(self, spec: CacheSpec, count: int) -> tuple[Tensor, ...]: ...

    def require(self, *operators: str) -> None:
        """A layer names those of its operators that have a default."""
        self.fallbacks.update(name for name in operators if getattr(type(self), name) is getattr(Backend, name))

    @property
    def reads_step(self) -> bool:
        """Whether some operator needs `Batch.step`, and so cannot be part of a graph."""
        return not self.fallbacks.isdisjoint(("convolve", "delta_rule"))

    @abc.abstractmethod
    def prepare(self, forward: Callable[[B], R]) -> RunStep:
        """Makes a model's forward function ready to run. It may be called once to record it, and never again."""

    # Operators that every backend has

    @abc.abstractmethod
    def token_ids(self, batch: B) -> R:
        """Integers, `[tokens, 1]`."""

    @abc.abstractmethod
    def embed(self, batch: B, table: Table, scale: float = 1.0) -> R: ...

    @abc.abstractmethod
    def rms_norm(self, x: R, norm: Norm, residual: R | None = None) -> R: ...

    @abc.abstractmethod
    def linear(self, x: R, matrix: Matrix, residual: R | None = None) -> R: ...

    @abc.abstractmethod
    def linear_heads(self, x: R, matrix: Matrix) -> R:
        """Cuts a row into one head for each matrix, and multiplies each head's first values by its own."""

    @abc.abstractmethod
    def route(self, logits: R, routing: Routing, choice_bias: Tensor | None) -> Choices[R]:
        """`choice_bias` is added to the scores for choosing, and not for weighting."""

    @abc.abstractmethod
    def experts(self, x: R, choices: Choices[R], gated: Matrix, down: Matrix, residual: R | None = None) -> R:
        """The weighted sum of the answers of each token's chosen experts."""

    @abc.abstractmethod
    def rope_angles(self, batch: B, frequencies: Tensor, magnitude: float) -> Angles[R]: ...

    @abc.abstractmethod
    def write_cache(
        self, batch: B, qkv: R, angles: Angles[R], cache: Cache[Heads], norms: tuple[Norm, Norm] | None = None
    ) -> R:
        """Norms and turns queries and keys, caches keys and values, and returns the queries. It may overwrite `qkv`."""

    @abc.abstractmethod
    def write_latent_cache(
        self, batch: B, queries: R, absorbed: R, latents: R, angles: Angles[R], cache: Cache[LatentHeads], norm: Norm
    ) -> R:
        """Caches the normed latents and their turned ends. A query is `absorbed`, then the turned end of `queries`."""

    @abc.abstractmethod
    def attend(self, batch: B, queries: R, cache: Cache[Heads | LatentHeads], lse: bool = False) -> tuple[R, R | None]:
        """Each head's mix of values and, with `lse`, its scores' float32 log-sum-exp, by which partial mixes merge."""

    @abc.abstractmethod
    def output_rows(self, batch: B, x: R) -> R:
        """Keeps the tokens whose logits are wanted."""

    @abc.abstractmethod
    def apply(self, function: RowsFunction, inputs: Sequence[R], outputs: Sequence[RowsSpec]) -> Sequence[R]:
        """Plain torch between operators: calls `function` in each step on the inputs' tensors."""

    # Operators that run in plain torch unless a backend has its own. defaults.py defines them.

    def gate(self, x: R, gates: R, activation: Literal["sigmoid", "silu"], norm: Norm | None = None) -> R:
        return self._plain(lambda x, gates: defaults.gate(x, gates, activation, norm), x.shape[1], x, gates)

    def soft_cap(self, x: R, cap: float) -> R:
        return self._plain(lambda x: defaults.soft_cap(x, cap), x.shape[1], x)

    def convolve(self, batch: B, x: R, weight: Tensor, cache: Cache[SlotSpec]) -> R:
        return self._plain(lambda x: defaults.convolve(batch.step, x, weight, cache), x.shape[1], x)

    def delta_rule(self, batch: B, qkv: R, gates: R, decay: Decay, cache: Cache[SlotSpec]) -> R:
        heads, value_dim, _ = cache.spec.shape
        return self._plain(
            lambda x, y: defaults.delta_rule(batch.step, x, y, decay, cache), heads * value_dim, qkv, gates
        )

    def _plain(self, function: Callable[..., Tensor], width: int, *inputs: R) -> R:
        def call(*tensors: Tensor) -> list[Tensor]:
            return [function(*(tensor.float() for tensor in tensors)).to(tensors[0].dtype)]

        return self.apply(call, inputs, [RowsSpec(inputs[0].shape[0], width)])[0]

    # Hints, for a device that can do two things at once.

    def prefetch(self, matrix: Matrix, after: R) -> None:
        """Says that `matrix` will be needed soon after `after` is made."""

    def branches(self, x: R, main: Branch[R], side: Branch[R], residual: R | None) -> R:
        """Adds two updates, neither of which needs the other."""
        return side(x, main(x, residual))


AnyBackend = Backend[Rows, Batch]
"""As a model sees one."""
