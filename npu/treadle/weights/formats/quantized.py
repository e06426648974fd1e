"""What a quantised format says about itself."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

Read = Callable[[str, tuple[int, ...]], Tensor]
"""A file's tensor, by its name and the shape that it must have."""


@dataclass(frozen=True)
class Quantized(abc.ABC):
    """Weights `[..., rows, width]`. A checkpoint that holds `X.weight` so has a tensor `X.weight_<name>`."""

    name: ClassVar[str]
    bytes_per_weight: ClassVar[float]
    block: ClassVar[int]
    """Columns can be cut only at its multiples."""

    @classmethod
    @abc.abstractmethod
    def quantize(cls, weights: Tensor) -> Self: ...

    @classmethod
    @abc.abstractmethod
    def read(cls, read: Read, linear: str, shape: tuple[int, ...]) -> Self: ...

    @abc.abstractmethod
    def stored(self, linear: str) -> dict[str, Tensor]:
        """What `read` reads. A tensor that several matrices share has the same name from each."""

    @abc.abstractmethod
    def __getitem__(self, rows: Any) -> Self: ...

    @abc.abstractmethod
    def columns(self, columns: slice) -> Self: ...

    @abc.abstractmethod
    def restored(self, width: int) -> Tensor:
        """Float32 `[..., rows, width]`."""

    @abc.abstractmethod
    def multiply(self, inputs: Tensor) -> Tensor:
        """`inputs @ weights.T`, rounded as the CPU kernels round it."""


Format = type[Quantized]
