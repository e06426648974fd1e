"""What every kind of layer declares, and what it is given to slice and to build itself."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from treadle.backends.operands import Angles, Batch, Cache, CacheSpec, Heads, Rows
from treadle.config.plan import Plan
from treadle.distributed.disaggregation import Partners
from treadle.distributed.output_parallel import OutputParallel
from treadle.distributed.peers import Peers
from treadle.distributed.plan import share
from treadle.distributed.tensor_parallel import TensorParallel
from treadle.model.loading import Loader
from treadle.model.parameters import MatrixSpec, Parameter, times
from treadle.model.rope import Rope
from treadle_common.errors import UserError


@dataclass
class Forward:
    """What the layers of one forward pass share."""

    batch: Batch
    angles: Sequence[Angles[Rows]]
    """Of each RoPE."""
    carried: dict[str, Rows] = dataclasses.field(default_factory=dict)
    """Activations for later layers, which lose rows along with the hidden state."""
    selected: Rows | None = None
    """The tokens that the last indexer chose."""


Transform = Callable[[Forward, Rows], Rows]
Update = Callable[[Forward, Rows, Rows | None], Rows]
"""From rows and a residual, the residual plus an update."""


@dataclass(frozen=True)
class Shard:
    """Which slice to take."""

    plan: Plan
    rank: int
    block: int = 1
    """Inputs are cut only at its multiples, since a quantised format's share a scale."""

    def heads(self, total: int, what: str = "heads") -> slice:
        if total % (size := self.plan.attn_tp_size):
            fitting = ", ".join(str(each) for each in range(1, total + 1) if not total % each)
            raise UserError(f"attn_tp_size {size} does not divide the model's {total} {what}; use {fitting}")
        return share(total, size, self.rank)

    def output(self, matrix: MatrixSpec, total: int, own: slice | None = None) -> MatrixSpec:
        """The columns that meet this rank's `own` of `total` heads, or else an equal share."""
        own = own or self.heads(total)
        return matrix.columns(times(own, matrix.inputs // total), self.block, has_bias=not own.start)


class Builder:
    def __init__(self, load: Loader, width: int, peers: Peers, dtype: torch.dtype) -> None:
        """Rows between layers have `width` and `dtype`."""
        self.load, self.backend, self.width = load, load.backend, width
        self.plan, self.groups, self._peers = peers.plan, peers.groups, peers
        self.ropes: dict[Rope, int] = {}
        self.caches: dict[Heads, Cache[Heads]] = {}
        """The latest of each kind, which a later layer may read in place of its own."""
        self._dtype = dtype

    def rope(self, rope: Rope) -> int:
        """Its place among a step's angles, which layers with equal RoPEs share."""
        return self.ropes.setdefault(rope.within(self.backend.limits.context), len(self.ropes))

    def parallel(self, size: int) -> TensorParallel:
        return TensorParallel(self.groups.get(size), self.plan, self.backend, self.width, self._dtype)

    def output_parallel(self) -> TensorParallel:
        """The ranks that share a mixer's output projection."""
        plan = self.plan
        if plan.o_proj_tp_size in (1, plan.attn_tp_size):
            return self.parallel(plan.attn_tp_size)
        return OutputParallel(self.groups[plan.o_proj_tp_size], plan, self.backend, self.width, self._dtype)

    @functools.cached_property
    def partners(self) -> Partners:
        peers = self._peers
        assert peers.counterparts
        return Partners(peers.counterparts, peers.micro_batches.pause, self.backend, self.width, self._dtype)


@dataclass(frozen=True, kw_only=True)
class Declared:
    """A part of a model. Loading, conversion, memory planning and ranks all work from these declarations."""

    def weights(self) -> Iterator[Parameter]:
        """Those among its fields, and theirs."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            for each in value if isinstance(value, tuple | list) else [value]:
                yield from each.weights() if isinstance(each, Declared) else [each] * isinstance(each, Parameter)

    def shard(self, shard: Shard) -> Self:
        """Unless a kind says otherwise, every rank holds all of it."""
        return self

    def lends(self) -> Hashable:
        """Names what it leaves for a later layer, if anything. A pipeline keeps the two on one rank."""
        return None

    def borrows(self) -> Hashable:
        return None


@dataclass(frozen=True, kw_only=True)
class Mixer(Declared, abc.ABC):
    """Lets a token see those before it. It is sharded only if `attn_tp_size` is above 1."""

    output: MatrixSpec
    """The layer applies it, since the last needs it for few of its rows."""

    @abc.abstractmethod
    def state(self) -> Sequence[CacheSpec]: ...

    @abc.abstractmethod
    def shard(self, shard: Shard) -> Self: ...

    @abc.abstractmethod
    def build(self, builder: Builder) -> Transform:
        """From normed rows to the heads' outputs."""


@dataclass(frozen=True, kw_only=True)
class FeedForward(Declared, abc.ABC):
    """Works on each token alone."""

    @abc.abstractmethod
    def build(self, builder: Builder) -> Update: ...

    def expert_weights(self) -> Sequence[tuple[MatrixSpec, float]]:
        """The matrices that are experts', each with the share of it that one token reads."""
        return ()

    def parted(self) -> "tuple[FeedForward, FeedForward]":
        """Under `enable_afd`, what stays with the attention, and what goes to the ranks that hold experts."""
        return self, NoFeedForward()


@dataclass(frozen=True, kw_only=True)
class NoFeedForward(FeedForward):
    """For a layer that is only a mixer."""

    def build(self, builder: Builder) -> Update:
        return lambda forward, x, residual: x if residual is None else residual


@dataclass(frozen=True, kw_only=True)
class RemoteExperts(FeedForward):
    """Stands for a mixture that other ranks hold."""

    def build(self, builder: Builder) -> Update:
        partners = builder.partners
        return lambda forward, x, residual: partners.ask(x, residual)


@dataclass(frozen=True, kw_only=True)
class Stage(Declared, abc.ABC):
    """Changes each token's hidden state before the first layer, or at the end of one."""

    @abc.abstractmethod
    def build(self, builder: Builder) -> Transform: ...
