"""The arguments of one call, as tensors plus everything else, and variations on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

CONSTANT_TYPES = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class Layout:
    """Where the tensors sit in nested tuples, lists and dicts, and the constants that sit between them."""

    spec: pytree.TreeSpec
    constants: dict[int, Any]  # By position among the leaves.
    names: tuple[str, ...]  # One for each tensor, such as "[0]['forces']".

    @classmethod
    def of(cls, value: Any) -> tuple[Self, list[Tensor]]:
        leaves, spec = pytree.tree_flatten_with_path(value)
        constants = {index: leaf for index, (_, leaf) in enumerate(leaves) if not isinstance(leaf, Tensor)}
        tensors = [(pytree.keystr(path), leaf) for path, leaf in leaves if isinstance(leaf, Tensor)]
        return cls(spec, constants, tuple(name for name, _ in tensors)), [tensor for _, tensor in tensors]

    @property
    def opaque(self) -> list[str]:
        """The types of the leaves that are neither tensors nor plain constants."""
        return [type(leaf).__name__ for leaf in self.constants.values() if type(leaf) not in CONSTANT_TYPES]

    @property
    def key(self) -> str:
        """Equal for equal layouts."""
        plain = {index: leaf for index, leaf in self.constants.items() if type(leaf) in CONSTANT_TYPES}
        return f"{self.spec} {plain} {self.opaque}"

    def fill(self, tensors: Sequence[Any]) -> Any:
        leaves = list(tensors)
        for index, constant in self.constants.items():
            leaves.insert(index, constant)
        return self.spec.unflatten(leaves)

    def blank(self) -> Any:
        """The value, with empty tensors."""
        return self.fill([torch.empty(0)] * len(self.names))

    def take(self, value: Any) -> list[Any]:
        """What `value` has in the tensors' places. Raises ValueError if the rest of it differs."""
        leaves = self.spec.flatten_up_to(value)
        for index, constant in reversed(self.constants.items()):
            leaf = leaves.pop(index)
            if type(leaf) is not type(constant) or leaf != constant:
                raise ValueError(f"expected {constant!r}, not {leaf!r}")
        return leaves


def fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous copies with no history, which a module may write to."""
    return [t.detach().clone(memory_format=torch.contiguous_format).requires_grad_(t.requires_grad) for t in tensors]


def batch_size(tensors: Sequence[Tensor]) -> int:
    """The first dimension of the first tensor that has one, or 0."""
    return next((tensor.shape[0] for tensor in tensors if tensor.dim()), 0)


def varied(tensors: Sequence[Tensor], size: int) -> list[Tensor]:
    """Similar tensors with `size` rows wherever the batch size leads the shape.

    Rows are reused, which keeps indices in range. Floats are then scaled a little, which keeps signs, zeros and
    infinities, and so the meaning of masks and the domains of most functions.
    """
    batch = batch_size(tensors)
    generator = torch.Generator().manual_seed(size)
    results = []
    for tensor in tensors:
        result = tensor.detach()
        if batch and tensor.shape[:1] == (batch,):
            result = result[(torch.arange(size, device=tensor.device) + 1) % batch]
        if result.is_floating_point() or result.is_complex():
            scale = 1 - torch.rand(result.shape, generator=generator, device="cpu") / 4
            result = result * scale.to(result.device, result.dtype)
        results.append(result.clone().requires_grad_(tensor.requires_grad))
    return results


def shapes(tensors: Sequence[Tensor]) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tensors)
