"""What a quantised format says about itself."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

Read = Callable[[str, tuple[int, ...]], Tensor]
"""A file's tensor, by its name and the shape that it must have."""


@dataclass(frozen=True)
class Quantized(abc.ABC):
    """Weights `[..., rows, width]`."""

    name: ClassVar[str]
    bytes_per_weight: ClassVar[float]
    block: ClassVar[int]
    """Columns can be cut only at its multiples."""

    @abc.abstractmethod
    def __getitem__(self, rows: Any) -> Self: ...

    @abc.abstractmethod
    def columns(self, columns: slice) -> Self: ...

    @abc.abstractmethod
    def restored(self, width: int) -> Tensor:
        """Float32 `[..., rows, width]`."""


Format = type[Quantized]


class Kept(NamedTuple):
    """How a file holds a weight that is to keep its precision."""

    name: str
    format: Format | None
    """None is floats. For a type that has no kernels, it is the format that stands in."""
    order: int = 0
    """Tells apart the orders in which columns are stored. 0 is their own."""
