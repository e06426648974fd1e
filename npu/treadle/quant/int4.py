"""Treadle's int4 format for weights. They are rotated as in int8, and meet the same int8 inputs.

A weight is a *level* from -8 to 7, times its half's int8 scale, times its row's float *unit*. A *half* is every other
pair of a group. docs/kernels.md says why.
"""

from dataclasses import dataclass
from typing import Any

import torch

from treadle.quant import int8
from treadle.quant.int8 import GROUP

HALF = GROUP // 2
BYTES_PER_WEIGHT = 0.5 + 1 / HALF
LEVEL_BIAS = 8
MOST_SCALE = 127


@dataclass(frozen=True)
class Int4Weight:
    values: torch.Tensor
    """uint8 `[..., rows, groups, HALF]`: levels plus 8. Four bytes hold four levels low, and the next four high."""
    scales: torch.Tensor
    """int8 `[..., rows, groups, 2]`"""
    units: torch.Tensor
    """float32 `[..., rows]`"""
    signs: torch.Tensor
    """Of the rotation, `[GROUP]`."""

    def __getitem__(self, rows: Any) -> "Int4Weight":
        return Int4Weight(self.values[rows], self.scales[rows], self.units[rows], self.signs)

    def groups(self, groups: slice) -> "Int4Weight":
        values, scales = self.values[..., groups, :].contiguous(), self.scales[..., groups, :].contiguous()
        return Int4Weight(values, scales, self.units, self.signs)

    def rotated(self) -> torch.Tensor:
        """Float32 `[..., rows, groups, GROUP]`."""
        quads = torch.unflatten(self.values, -1, (-1, 4))
        levels = torch.cat([quads & 15, quads >> 4], dim=-1).flatten(-2).float() - LEVEL_BIAS
        return levels * (self.scales * self.units[..., None, None]).repeat_interleave(2, -1).tile(GROUP // 4)

    def restored(self, width: int) -> torch.Tensor:
        """Float32 `[..., rows, width]`, with the rotation undone."""
        return int8.unrotate(self.rotated(), self.signs, width)


def halves(groups: torch.Tensor) -> torch.Tensor:
    """`[..., GROUP]` as `[..., 2, HALF]`."""
    return torch.unflatten(groups, -1, (-1, 2, 2)).transpose(-3, -2).flatten(-2)


def pack_levels(levels: torch.Tensor) -> torch.Tensor:
    """`Int4Weight.values`, from levels as `[..., GROUP]`."""
    low, high = torch.unflatten((levels + LEVEL_BIAS).to(torch.uint8), -1, (-1, 2, 4)).unbind(-2)
    return (low | high << 4).flatten(-2)


def round_weights(weights: torch.Tensor) -> Int4Weight:
    """Plain rounding. Each half's value of greatest size goes on level -8, which has no positive twin."""
    signs = int8.SIGNS.to(weights.device)
    groups = int8.rotate(weights, signs)
    units = groups.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30) / (LEVEL_BIAS * MOST_SCALE)
    least, most = halves(groups).aminmax(dim=-1)
    exact = torch.where(most > -least, most, least) / (units * -LEVEL_BIAS)
    scales = exact.abs().clamp(1, MOST_SCALE).round() * torch.where(exact < 0, -1, 1)
    steps = (scales * units).repeat_interleave(2, -1).tile(GROUP // 4)
    levels = (groups / steps).clamp(-LEVEL_BIAS, LEVEL_BIAS - 1).round()
    return Int4Weight(pack_levels(levels), scales.to(torch.int8), units[..., 0, 0], signs)
