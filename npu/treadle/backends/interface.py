"""What a backend offers a model."""

import abc
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor

from treadle.backends import defaults, sparse_defaults
from treadle.backends.operands import (
    Activation,
    Angles,
    Batch,
    Cache,
    CacheSpec,
    Choices,
    Compression,
    Decay,
    Heads,
    LatentHeads,
    Layout,
    LowRank,
    Matrix,
    Norm,
    OwnCacheSpec,
    Projection,
    R,
    Rotary,
    Routing,
    Rows,
    RowsSpec,
    Scan,
    Selection,
    SlotSpec,
    Streams,
    Table,
    TokenSpec,
)
from treadle.backends.step import Limits, RunStep

B = TypeVar("B", bound=Batch)
C = TypeVar("C", bound=CacheSpec)
RowsFunction = Callable[..., Sequence[Tensor]]
Branch = Callable[[R, R | None], R]
"""From rows and a residual, the residual plus an update."""
_READING_STEP = "convolve", "delta_rule", "channel_delta_rule", "selective_scan", "write_tokens"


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
    embeds_from_head = False
    """Whether `embed` takes any head's `Matrix`, so that a tied embedding is held once."""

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

    def adopt(self, matrix: Matrix) -> Matrix:
        """An engine's matrix, where the backend wants it."""
        return matrix

    def adapted(self, matrix: Matrix, update: LowRank) -> Matrix:
        """For `linear`, which then adds to each row what its chunk's adapter gives."""
        raise NotImplementedError

    def cache(self, spec: C) -> Cache[C]:
        group, count = list(self.limits.blocks).index(spec.state), self.limits.blocks[spec.state] + 1
        if not isinstance(spec, TokenSpec):
            return Cache(spec, group, self._blocks(spec, count))
        rows = torch.empty(count * spec.page_rows, spec.width, dtype=spec.held_as(self.cache_dtype), device=self.device)
        return Cache(spec, group, (rows,))

    @abc.abstractmethod
    def _blocks(self, spec: OwnCacheSpec, count: int) -> tuple[Tensor, ...]: ...

    def require(self, *operators: str, **perhaps: object) -> None:
        """A layer names those of its operators that have a default. It uses one of `perhaps` if the value is true."""
        used = [*operators, *(name for name, is_used in perhaps.items() if is_used)]
        self.fallbacks.update(name for name in used if getattr(type(self), name) is getattr(Backend, name))

    @property
    def reads_step(self) -> bool:
        """Whether some operator needs `Batch.step`, and so cannot be part of a graph."""
        return not self.fallbacks.isdisjoint(_READING_STEP)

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
    def embed_positions(self, batch: B, table: Tensor) -> R:
        """The row of a `vector`, `[context, width]`, at each token's position."""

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
    def experts(
        self,
        x: R,
        choices: Choices[R],
        up: Matrix,
        down: Matrix,
        residual: R | None = None,
        activation: Activation | None = None,
    ) -> R:
        """The weighted sum of the answers of each token's chosen experts. `activation` follows an `up` with no gate."""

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

    # Operators that run in plain torch unless a backend has its own. The two files of defaults define them.

    def embed_types(self, batch: B, table: Tensor) -> R:
        """The row of a `vector`, `[types, width]`, for each token's type."""
        rows = RowsSpec(self.limits.tokens, table.shape[1])
        return self.apply(lambda: [table[batch.step.token_types]], [], [rows])[0]

    def pool(self, batch: B, x: R, mode: Literal["cls", "mean", "max"]) -> R:
        """One row for each chunk."""
        return self._plain(lambda x: defaults.pool(batch.step, x, mode), x.shape[1], x)

    def layer_norm(self, x: R, norm: Norm, bias: Tensor) -> R:
        return self._plain(lambda x: defaults.layer_norm(x, norm, bias), x.shape[1], x)

    def norm_groups(self, x: R, norm: Norm, start: int = 0) -> R:
        """It may overwrite `x`."""
        return self._plain(lambda x: defaults.norm_groups(x, norm, start), x.shape[1], x)

    def activate(self, x: R, activation: Activation) -> R:
        return self._plain(lambda x: defaults.activate(x, activation), activation.width(x.shape[1]), x)

    def gate(self, x: R, gates: R, activation: Literal["sigmoid", "silu"], norm: Norm | None = None) -> R:
        return self._plain(lambda x, gates: defaults.gate(x, gates, activation, norm), x.shape[1], x, gates)

    def gate_heads(self, x: R, gates: R, bias: Tensor | None = None) -> R:
        return self._plain(lambda x, gates: defaults.gate_heads(x, gates, bias), x.shape[1], x, gates)

    def multiply(self, x: R, factors: R) -> R:
        return self._plain(defaults.multiply, x.shape[1], x, factors)

    def scale(self, x: R, factor: float, residual: R | None = None) -> R:
        inputs = [x] if residual is None else [x, residual]
        return self._plain(lambda x, onto=0: onto + x * factor, x.shape[1], *inputs)

    def columns(self, x: R, start: int, width: int) -> R:
        return self._plain(lambda x: defaults.columns(x, start, width), width, x)

    def soft_cap(self, x: R, cap: float) -> R:
        return self._plain(lambda x: defaults.soft_cap(x, cap), x.shape[1], x)

    def rotate(self, x: R, angles: Angles[R], rotary: Rotary) -> R:
        """It may overwrite `x`."""
        return self._plain(lambda x, angles: defaults.rotate(x, angles, rotary), x.shape[1], x, angles.rows)

    def read_streams(self, x: R, mixes: R, streams: Streams) -> R:
        return self._plain(lambda x, y: defaults.read_streams(x, y, streams), x.shape[1] // streams.count, x, mixes)

    def write_streams(self, x: R, update: R, mixes: R, streams: Streams) -> R:
        return self._plain(lambda x, y, z: defaults.write_streams(x, y, z, streams), x.shape[1], x, update, mixes)

    def route_by_roots(self, logits: R, routing: Routing, table: Tensor, token_ids: R | None) -> Choices[R]:
        outputs = [RowsSpec(logits.shape[0], routing.chosen, dtype) for dtype in (torch.float32, torch.int32)]
        inputs = [logits] if token_ids is None else [logits, token_ids]
        return Choices(
            *self.apply(lambda x, ids=None: defaults.route_by_roots(x, routing, table, ids), inputs, outputs)
        )

    def scale_choices(self, choices: Choices[R], scales: Tensor) -> Choices[R]:
        """Multiplies each weight by its expert's scale. This and the next may overwrite `choices`."""
        weights, experts = choices.weights, choices.experts
        return Choices(self._plain(lambda x, y: x * scales[y.long()], weights.shape[1], weights, experts), experts)

    def split_zero_experts(self, choices: Choices[R], count: int) -> tuple[Choices[R], R]:
        rows, chosen = choices.weights.shape
        outputs = RowsSpec(rows, chosen), RowsSpec(rows, chosen, torch.int32), RowsSpec(rows, 1)
        weights, experts, total = self.apply(
            lambda x, y: defaults.split_zero_experts(x, y, count), [choices.weights, choices.experts], outputs
        )
        return Choices(weights, experts), total

    def convolve(
        self, batch: B, x: R, weight: Tensor, cache: Cache[SlotSpec], bias: Tensor | None = None, silu: bool = True
    ) -> R:
        return self._plain(lambda x: defaults.convolve(batch.step, x, weight, cache, bias, silu), x.shape[1], x)

    def delta_rule(self, batch: B, qkv: R, gates: R, decay: Decay, cache: Cache[SlotSpec]) -> R:
        """With one decay for a head. `gates` has each head's strength, and then each head's input to `decay`."""

        def call(qkv: Tensor, gates: Tensor) -> Tensor:
            strengths, decays = gates.chunk(2, dim=1)
            return defaults.delta_rule(batch.step, qkv, strengths, decays, decay, cache)

        return self._plain(call, math.prod(cache.spec.shape[:2]), qkv, gates)

    def channel_delta_rule(self, batch: B, qkv: R, strengths: R, decays: R, decay: Decay, cache: Cache[SlotSpec]) -> R:
        """With a decay for each column of a head's state."""

        def call(qkv: Tensor, strengths: Tensor, decays: Tensor) -> Tensor:
            return defaults.delta_rule(batch.step, qkv, strengths, decays, decay, cache)

        return self._plain(call, math.prod(cache.spec.shape[:2]), qkv, strengths, decays)

    def selective_scan(self, batch: B, xbc: R, times: R, scan: Scan, cache: Cache[SlotSpec]) -> R:
        width = math.prod(cache.spec.shape[:2])
        return self._plain(lambda x, y: defaults.selective_scan(batch.step, x, y, scan, cache), width, xbc, times)

    def write_tokens(self, batch: B, x: R, cache: Cache[TokenSpec]) -> None:
        self._for_effect(lambda x: sparse_defaults.write_tokens(batch.step, x, cache), x)

    def write_compressed(self, batch: B, recent: Selection[R], how: Compression, cache: Cache[TokenSpec]) -> None:
        source = recent.cache
        self._for_effect(
            lambda x: sparse_defaults.write_compressed(batch.step, Selection(x, source), how, cache), recent.places
        )

    def latest_tokens(self, batch: B, cache: Cache[TokenSpec], count: int) -> R:
        places = RowsSpec(self.limits.tokens, count, torch.int32)
        return self.apply(lambda: [sparse_defaults.latest_tokens(batch.step, cache, count)], [], [places])[0]

    def select_tokens(self, batch: B, queries: R, weights: R, cache: Cache[TokenSpec], count: int) -> R:
        def call(queries: Tensor, weights: Tensor) -> list[Tensor]:
            return [sparse_defaults.select_tokens(batch.step, queries, weights, cache, count)]

        return self.apply(call, [queries, weights], [RowsSpec(self.limits.tokens, count, torch.int32)])[0]

    def attend_selected(
        self,
        queries: R,
        selections: Sequence[Selection[R]],
        heads: int,
        scale: float,
        ends: R | None = None,
        sinks: Tensor | None = None,
    ) -> R:
        """Over the keys of one or two selections."""
        caches = [each.cache for each in selections]

        def call(*inputs: Tensor) -> list[Tensor]:
            own, *rest = (each.unflatten(1, (heads, -1)) for each in inputs[len(caches) :])
            chosen = [Selection(places, cache) for places, cache in zip(inputs, caches, strict=False)]
            return [sparse_defaults.attend_selected(own, rest[0] if rest else None, chosen, scale, sinks)]

        inputs = [*(each.places for each in selections), queries, *([] if ends is None else [ends])]
        return self.apply(call, inputs, [RowsSpec(self.limits.tokens, queries.shape[1])])[0]

    def _for_effect(self, function: Callable[[Tensor], None], x: R) -> None:
        def call(x: Tensor) -> list[Tensor]:
            function(x)
            return []

        self.apply(call, [x], [])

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
