"""FP8 block weights, as DeepSeek and Qwen publish them."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from treadle.weights.formats.quantized import Quantized

GROUP = 128


@dataclass(frozen=True)
class Fp8Weight(Quantized):
    """Each row has its own copy of its blocks' scales, so rows can be cut anywhere. The last group may be partial."""

    name, bytes_per_weight, block = "FP8", 1 + 4 / GROUP, GROUP
    values: torch.Tensor
    """float8_e4m3fn `[rows, width]`"""
    scales: torch.Tensor
    """float32 `[rows, groups]`"""

    @staticmethod
    def fits(block: tuple[int, ...], width: int) -> bool:
        """Whether no group lies in two such blocks."""
        return block[1] >= width or not block[1] % GROUP

    @classmethod
    def of(cls, values: torch.Tensor, scales: torch.Tensor, block: tuple[int, ...]) -> Self:
        """From a scale for each block, which `fits`."""
        rows, width = values.shape
        bands, groups = torch.arange(rows, device="cpu") // block[0], torch.arange(0, width, GROUP, device="cpu")
        return cls(values, scales.float()[bands][:, groups // block[1]])

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.values[rows], self.scales[rows])

    def columns(self, columns: slice) -> Self:
        return type(self)(self.values[:, columns], self.scales[:, columns.start // GROUP : -(-columns.stop // GROUP)])

    def restored(self, width: int) -> torch.Tensor:
        result = self.values.float()
        for group, scales in zip(result.split(GROUP, dim=1), self.scales.T, strict=True):
            group *= scales[:, None]
        return result


def dequantize(weight: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """Multiplies each block of `[rows, columns]` by its scale, in float32. Blocks at the edges may be partial."""
    result = weight.to(torch.float32, copy=True)
    for band, band_scales in zip(result.split(block[0]), scales.float(), strict=True):
        band *= band_scales.repeat_interleave(block[1])[: weight.shape[1]]
    return result
