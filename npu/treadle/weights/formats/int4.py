"""Treadle's int4 format for weights. They are rotated as in int8, and meet the same int8 inputs.

A weight is a *level* from -8 to 7, times its half's int8 scale, times its row's float *unit*. A *half* is every other
pair of a group. docs/kernels.md says why.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch

from treadle.weights.formats import int8
from treadle.weights.formats.int8 import GROUP, ROTATION, groups_in
from treadle.weights.formats.quantized import Read

HALF = GROUP // 2
LEVEL_BIAS = 8
MOST_SCALE = 127
_SEARCHED = [0.85 + index * 0.025 for index in range(12)]


@dataclass(frozen=True)
class Int4Weight(int8.Rotated):
    name, bytes_per_weight = "int4", 0.5 + 1 / HALF
    values: torch.Tensor
    """uint8 `[..., rows, groups, HALF]`: levels plus 8. Four bytes hold four levels low, and the next four high."""
    scales: torch.Tensor
    """int8 `[..., rows, groups, 2]`"""
    units: torch.Tensor
    """float32 `[..., rows]`"""

    @classmethod
    def quantize(cls, weights: torch.Tensor) -> Self:
        """With no data. A half's scale errs least, of those near the one that puts its largest value on level -8."""
        signs = int8.SIGNS.to(weights.device)
        groups = int8.rotate(weights, signs)
        units = groups.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30) / (LEVEL_BIAS * MOST_SCALE)
        values = halves(groups / units)
        least, most = values.aminmax(dim=-1, keepdim=True)
        fitting = torch.where(most > -least, most, least) / -LEVEL_BIAS  # Level -8 has no positive twin.
        scales, least_loss = torch.ones_like(fitting), torch.full_like(fitting, torch.inf)
        for factor in _SEARCHED:
            tried = (fitting * factor).abs().clamp(1, MOST_SCALE).round() * torch.where(fitting < 0, -1, 1)
            loss = (_levels(values / tried) * tried - values).square().sum(-1, keepdim=True)
            scales, least_loss = torch.where(loss < least_loss, tried, scales), loss.minimum(least_loss)
        scales = scales[..., 0]
        steps = (scales * units).repeat_interleave(2, -1).tile(GROUP // 4)
        return cls(signs, pack_levels(_levels(groups / steps)), scales.to(torch.int8), units[..., 0, 0])

    @classmethod
    def read(cls, read: Read, linear: str, shape: tuple[int, ...]) -> Self:
        groups = (*shape[:-1], groups_in(shape[-1]))
        values, scales = read(f"{linear}.weight_int4", (*groups, HALF)), read(f"{linear}.weight_scale", (*groups, 2))
        return cls(read(ROTATION, (GROUP,)).clone(), values, scales, read(f"{linear}.weight_unit", shape[:-1]))

    def stored(self, linear: str) -> dict[str, torch.Tensor]:
        own = {"int4": self.values, "scale": self.scales, "unit": self.units}
        return {ROTATION: self.signs} | {f"{linear}.weight_{role}": tensor for role, tensor in own.items()}

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.signs, self.values[rows], self.scales[rows], self.units[rows])

    def columns(self, columns: slice) -> Self:
        groups = slice(columns.start // GROUP, groups_in(columns.stop))
        values, scales = self.values[..., groups, :].contiguous(), self.scales[..., groups, :].contiguous()
        return type(self)(self.signs, values, scales, self.units)

    def unpacked(self) -> torch.Tensor:
        """uint8 `[..., rows, groups, GROUP]`: levels plus 8."""
        quads = torch.unflatten(self.values, -1, (-1, 4))
        return torch.cat([quads & 15, quads >> 4], dim=-1).flatten(-2)

    def rotated(self) -> torch.Tensor:
        levels = self.unpacked().float() - LEVEL_BIAS
        return levels * (self.scales * self.units[..., None, None]).repeat_interleave(2, -1).tile(GROUP // 4)


def _levels(exact: torch.Tensor) -> torch.Tensor:
    return exact.clamp(-LEVEL_BIAS, LEVEL_BIAS - 1).round()


def halves(groups: torch.Tensor) -> torch.Tensor:
    """`[..., GROUP]` as `[..., 2, HALF]`."""
    return torch.unflatten(groups, -1, (-1, 2, 2)).transpose(-3, -2).flatten(-2)


def pack_levels(levels: torch.Tensor) -> torch.Tensor:
    """`Int4Weight.values`, from levels as `[..., GROUP]`."""
    low, high = torch.unflatten((levels + LEVEL_BIAS).to(torch.uint8), -1, (-1, 2, 4)).unbind(-2)
    return (low | high << 4).flatten(-2)
