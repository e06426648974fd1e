"""Treadle's int8 format, for weights and for the inputs that meet them. docs/kernels.md says why it has this shape.

Both sides are rotated, GROUP values at a time, by one orthogonal matrix, which spreads outliers and keeps every dot
product. Each group then has its own scale.
"""

import abc
import functools
from dataclasses import dataclass
from typing import Any, Self

import torch

from treadle.weights.formats.hadamard import hadamard
from treadle.weights.formats.quantized import Quantized, Read

GROUP = 64
ROTATION = "rotation_signs"

_SIGN_BITS = 0x9E3779B97F4A7C15  # Any pattern will do that is unlike the Hadamard matrix's own rows.
SIGNS = torch.tensor([-1 if _SIGN_BITS >> bit & 1 else 1 for bit in range(GROUP)], dtype=torch.float32, device="cpu")

# The bounds that let the kernels add in 16 bits, less what rounding can add.
_MOST_VALUE = 126.999
_MOST_WEIGHT_NORM = 200 - 1.42
_MOST_INPUT_NORM = 163 - 1.42
_RUN = 16


@dataclass(frozen=True)
class Rotated(Quantized):
    """One of Treadle's own formats. A checkpoint that holds `X.weight` so has a tensor `X.weight_<name>`."""

    block = GROUP
    signs: torch.Tensor
    """Of the rotation, `[GROUP]`."""

    @classmethod
    @abc.abstractmethod
    def quantize(cls, weights: torch.Tensor) -> Self: ...

    @classmethod
    @abc.abstractmethod
    def read(cls, read: Read, linear: str, shape: tuple[int, ...]) -> Self: ...

    @abc.abstractmethod
    def stored(self, linear: str) -> dict[str, torch.Tensor]:
        """What `read` reads. A tensor that several matrices share has the same name from each."""

    @abc.abstractmethod
    def rotated(self) -> torch.Tensor:
        """Float32 `[..., rows, groups, GROUP]`."""

    def restored(self, width: int) -> torch.Tensor:
        return unrotate(self.rotated(), self.signs, width)

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        """`inputs @ weights.T`, as the CPU kernels round it. The inputs' scales also bound the sum of each pair."""
        groups = rotate(inputs, self.signs)
        pair_sums = groups.unflatten(-1, (-1, 2)).sum(-1)
        scales = _scales(groups, torch.cat([groups, pair_sums], dim=-1).abs(), _MOST_INPUT_NORM)
        return ((groups / scales).round() * scales).flatten(-2) @ self.rotated().flatten(-2).T


@dataclass(frozen=True)
class Int8Weight(Rotated):
    name, bytes_per_weight = "int8", 1 + 2 / GROUP
    values: torch.Tensor
    """int8 `[..., rows, groups, GROUP]`"""
    scales: torch.Tensor
    """bfloat16 `[..., rows, groups]`"""

    @classmethod
    def quantize(cls, weights: torch.Tensor) -> Self:
        signs = SIGNS.to(weights.device)
        groups = rotate(weights, signs)
        exact = _scales(groups, groups.abs(), _MOST_WEIGHT_NORM)
        scales = ((exact.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)  # Rounded up, to keep the bounds.
        return cls(signs, (groups / scales).round().to(torch.int8), scales[..., 0].bfloat16())

    @classmethod
    def read(cls, read: Read, linear: str, shape: tuple[int, ...]) -> Self:
        groups = (*shape[:-1], groups_in(shape[-1]))
        values, scales = read(f"{linear}.weight_int8", (*groups, GROUP)), read(f"{linear}.weight_scale", groups)
        return cls(read(ROTATION, (GROUP,)).clone(), values, scales)

    def stored(self, linear: str) -> dict[str, torch.Tensor]:
        return {ROTATION: self.signs, f"{linear}.weight_int8": self.values, f"{linear}.weight_scale": self.scales}

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.signs, self.values[rows], self.scales[rows])

    def columns(self, columns: slice) -> Self:
        groups = slice(columns.start // GROUP, groups_in(columns.stop))
        return type(self)(self.signs, self.values[..., groups, :].contiguous(), self.scales[..., groups].contiguous())

    def rotated(self) -> torch.Tensor:
        return self.values * self.scales.float()[..., None]


def groups_in(width: int) -> int:
    return -(-width // GROUP)


def rotation(signs: torch.Tensor) -> torch.Tensor:
    """`[GROUP, GROUP]`: the signs, then the orthonormal Hadamard matrix."""
    return signs[:, None] * _hadamard(signs.device)


def rotate(rows: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    """`[..., width]` to float32 `[..., groups, GROUP]`. Zeros fill the last group."""
    padded = torch.nn.functional.pad(rows.float(), (0, -rows.shape[-1] % GROUP))
    return torch.unflatten(padded, -1, (-1, GROUP)) @ rotation(signs)


def unrotate(groups: torch.Tensor, signs: torch.Tensor, width: int) -> torch.Tensor:
    return (groups @ rotation(signs).T).flatten(-2)[..., :width].contiguous()


@functools.cache
def _hadamard(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return hadamard(GROUP, device)


def _scales(groups: torch.Tensor, magnitudes: torch.Tensor, most_norm: float) -> torch.Tensor:
    peaks = magnitudes.amax(-1, keepdim=True).clamp(min=1e-30)
    # A chain is every other pair of values in a run.
    chain_norms: torch.Tensor = torch.unflatten(groups / peaks, -1, (-1, _RUN // 4, 2, 2)).square().sum((-3, -1)).sqrt()
    return peaks * (chain_norms.amax((-2, -1))[..., None] / most_norm).clamp(min=1 / _MOST_VALUE)
