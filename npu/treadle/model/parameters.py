"""A model's weights, by the checkpoint's names, and a rank's slices of them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from treadle.backends.operands import Gate, Layout
from treadle.weights.formats import Format, Int8Weight, Kept, Scheme
from treadle.weights.formats.blocks import BLOCK


@dataclass(frozen=True)
class Linear:
    """The tensors `<name>.weight`, which is `[..., outputs, inputs]`, and perhaps `<name>.bias`."""

    name: str
    shape: tuple[int, ...]
    bias: bool = False
    kept: Kept | None = None
    """How its file holds it, if that wins over a `Scheme`."""
    sensitive: bool = False
    """Gives it the format of the head."""

    @property
    def linear(self) -> "Linear":
        return self

    def part(self, rows: slice) -> "Part":
        return Part(self, rows)

    def split(self, *sizes: int) -> list["Part"]:
        """The projections that it holds one after another."""
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.part(slice(*pair)) for pair in bounds]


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

    def part(self, rows: slice) -> "Part":
        return replace(self, rows=slice(self.rows.start + rows.start, self.rows.start + rows.stop))


@dataclass(frozen=True)
class MatrixSpec:
    stack: Sequence[Sequence[Linear | Part]]
    """For each matrix, its projections. `Layout` explains these and the next two."""
    gate: Gate | None = None
    scale: float = 1.0
    role: Literal["layers", "head", "embedding", "exact"] = "layers"
    """Which of a `Scheme`'s formats it takes. An exact one takes none."""
    padding: tuple[int, int] = (0, 0)
    """How many zeros go before and after its input."""

    @property
    def first(self) -> Linear | Part:
        return self.stack[0][0]

    @property
    def inputs(self) -> int:
        return self.first.shape[1]

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.stack[0])

    @property
    def size(self) -> int:
        """How many weights it has."""
        return len(self.stack) * sum(math.prod(part.shape) for part in self.stack[0])

    def format(self, scheme: Scheme) -> Format | None:
        if self.role != "exact" and (kept := self.kept_formats()):
            return kept[0]
        return None if self.role == "exact" else getattr(scheme, "head" if self.first.linear.sensitive else self.role)

    def kept_formats(self) -> list[Format | None]:
        """Of each projection, if they keep their file's. They all become int8 where no kernel can take them so."""
        if not self.first.linear.kept:
            return []
        stack = [[part.linear.kept or Kept("", Int8Weight) for part in parts] for parts in self.stack]
        formats, orders = [kept.format for kept in stack[0]], {kept.order for each in stack for kept in each}
        columns = self.first.columns if isinstance(self.first, Part) else None
        is_cut = columns and any(
            each and (columns.start % each.block or columns.stop % each.block or any(orders)) for each in formats
        )
        # Several formats are several products, each of which fills whole blocks of the outputs.
        is_joinable = len(set(formats)) == 1 or not (
            self.gate
            or len(self.stack) > 1
            or {None, Int8Weight} & set(formats)
            or any(part.shape[0] % BLOCK for part in self.stack[0])
        )
        is_uniform = len(orders) == 1 and all([kept.format for kept in each] == formats for each in stack)
        return formats if is_uniform and is_joinable and not is_cut else [Int8Weight] * len(formats)

    def layout(self, scheme: Scheme) -> Layout:
        return Layout(
            inputs=self.inputs,
            outputs=tuple(part.shape[0] for part in self.stack[0]),
            count=len(self.stack),
            gate=self.gate,
            scale=self.scale,
            exact=self.role == "exact",
            format=self.format(scheme),
        )

    def rows(self, rows: slice) -> Self:
        """Of each projection."""
        return replace(self, stack=[[whole.part(rows) for whole in parts] for parts in self.stack])

    def take(self, *spans: slice) -> Self:
        """Those outputs of one matrix, counted across its projections."""
        (parts,) = self.stack
        starts = itertools.accumulate((part.shape[0] for part in parts), initial=0)
        overlaps = (
            (part, slice(max(span.start - start, 0), min(span.stop - start, part.shape[0])))
            for span, (part, start) in itertools.product(spans, zip(parts, starts, strict=False))
        )
        return replace(self, stack=[[part.part(rows) for part, rows in overlaps if rows.start < rows.stop]])

    def columns(self, own: slice, block: int, has_bias: bool) -> Self:
        """The ranks' products are added, so only one has the bias. A block that two share meets zeros in each."""
        held = slice(own.start - own.start % block, min(own.stop + -own.stop % block, self.inputs))
        stack = [
            [replace(whole.part(slice(0, whole.shape[0])), columns=held, has_bias=has_bias) for whole in parts]
            for parts in self.stack
        ]
        return replace(self, stack=stack, padding=(own.start - held.start, held.stop - own.stop))


@dataclass(frozen=True)
class VectorSpec:
    """A small tensor, which stays in float32."""

    name: str
    shape: tuple[int, ...]
    spans: Sequence[slice] = ()
    """Of its first dimension, those that a rank holds. None is all."""

    @property
    def length(self) -> int:
        return sum(span.stop - span.start for span in self.spans) or self.shape[0]


@dataclass(frozen=True, kw_only=True)
class NormSpec(VectorSpec):
    eps: float
    offset: float = 0.0
    """Added to the stored weight."""
    scale: float = 1.0
    """Multiplies the sum."""


Parameter = MatrixSpec | VectorSpec


def times(span: slice, factor: int, offset: int = 0) -> slice:
    return slice(offset + span.start * factor, offset + span.stop * factor)
