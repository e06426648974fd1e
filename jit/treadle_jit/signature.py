"""Which calls a compiled function is known to be right for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from treadle_jit import conditions
from treadle_jit.arguments import Arguments
from treadle_jit.conditions import Sizes

_REMEMBERED_SHAPES = 4096


class WrongType(ValueError):
    """An argument is not a plain tensor of the example's dtype, device and rank."""


@dataclass(frozen=True)
class TensorType:
    """In `shape`, a name such as "n0" stands for a size that may vary. Equal names are equal sizes."""

    dtype: str
    device: str
    shape: Sequence[int | str]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(str(tensor.dtype).removeprefix("torch."), str(tensor.device), tuple(tensor.shape))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]" + ("" if self.device == "cpu" else f" {self.device}")


def infer(calls: Sequence[Sequence[Tensor]]) -> list[TensorType]:
    """A dimension varies if it differs between the calls. Those that differ in step share a name."""
    names: dict[tuple[int, ...], str] = {}
    types = []
    for versions in zip(*calls, strict=True):
        first = TensorType.of(versions[0])
        shape = [
            sizes[0] if len(set(sizes)) == 1 else names.setdefault(sizes, f"n{len(names)}")
            for sizes in zip(*(tensor.shape for tensor in versions), strict=True)
        ]
        types.append(TensorType(first.dtype, first.device, shape))
    return types


def sizes_of(types: Sequence[TensorType], tensors: Sequence[Tensor]) -> Sizes:
    return {
        name: size
        for kind, tensor in zip(types, tensors, strict=True)
        for name, size in zip(kind.shape, tensor.shape, strict=False)
        if isinstance(name, str)
    }


def axes(arguments: Arguments, types: Sequence[TensorType]) -> dict[str, str]:
    """How messages name each varying size: by the first axis that has it."""
    found: dict[str, str] = {}
    for argument, kind in zip(arguments.names, types, strict=True):
        for axis, size in enumerate(kind.shape):
            if isinstance(size, str):
                found.setdefault(size, f"{argument}.shape[{axis}]")
    return found


class Signature:
    """Admits a call whose sizes meet the condition, if a checked call had its sizes of 0 and 1 in the same places."""

    def __init__(
        self, arguments: Arguments, types: Sequence[TensorType], condition: str, checked: Sequence[Sizes]
    ) -> None:
        self.arguments, self.types, self.condition, self.checked = arguments, types, condition, checked
        places = tuple(range(len(types)))
        self._positional = arguments.layout.fill(places) == (places, {}) and not arguments.layout.constants
        self._axes = axes(arguments, types)
        self._small = [{}, *map(conditions.small, checked)]
        self._admitted: set[tuple[Any, ...]] = set()

    def admit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The call's tensors, contiguous. Raises ValueError, saying why, for a call that is outside the signature."""
        plain = self._positional and not kwargs and len(args) == len(self.types)
        leaves = args if plain else self.arguments.take(args, kwargs)
        for name, leaf in zip(self.arguments.names, leaves, strict=True):
            if type(leaf) not in (Tensor, nn.Parameter) or leaf.layout != torch.strided or leaf.is_nested:
                raise WrongType(f"{name} must be a plain dense tensor, not {type(leaf).__name__}")
        key = tuple([(tensor.shape, tensor.dtype, tensor.device) for tensor in leaves])
        if key not in self._admitted:
            self._check(leaves)
            if len(self._admitted) < _REMEMBERED_SHAPES:
                self._admitted.add(key)
        return [tensor.contiguous() for tensor in leaves]

    def __str__(self) -> str:
        args, kwargs = self.arguments.layout.fill([_Bare(kind) for kind in self.types])
        listed = ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])
        return f"({listed})" + ("" if self.condition == "True" else f" where {self.condition}")

    def _check(self, tensors: Sequence[Tensor]) -> None:
        given = list(zip(self.arguments.names, self.types, map(TensorType.of, tensors), strict=True))
        for name, kind, found in given:
            if (found.dtype, found.device, len(found.shape)) != (kind.dtype, kind.device, len(kind.shape)):
                raise WrongType(f"{name} must be {kind.dtype} of rank {len(kind.shape)} on {kind.device}, not {found}")
        sizes: Sizes = {}
        for name, kind, found in given:
            for axis, (wanted, size) in enumerate(zip(kind.shape, found.shape, strict=True)):
                if isinstance(wanted, int) and size != wanted:
                    raise ValueError(f"{name}.shape[{axis}] is {size}, but it was {wanted} in every example")
                if isinstance(wanted, str) and size != sizes.setdefault(wanted, int(size)):
                    raise ValueError(
                        f"{name}.shape[{axis}] is {size} and {self._axes[wanted]} is {sizes[wanted]}, "
                        "but they were equal in every example"
                    )
        if (small := conditions.small(sizes)) not in self._small:
            where = conditions.describe(small, self._axes)
            raise ValueError(f"the code is not known to be right where {where}; give check_args such a call")
        if not conditions.holds(self.condition, sizes):
            raise ValueError(f"the code {conditions.explain(self.condition, sizes, self._axes)}")


class _Bare(str):
    """Prints without quotes inside a container."""

    def __repr__(self) -> str:
        return str(self)
