"""FP8 block weights, as DeepSeek and Qwen publish them."""

import torch


def dequantize(weight: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """Multiplies each block of `[rows, columns]` by its scale, in float32. Blocks at the edges may be partial."""
    result = weight.to(torch.float32, copy=True)
    for band, band_scales in zip(result.split(block[0]), scales.float(), strict=True):
        band *= band_scales.repeat_interleave(block[1])[: weight.shape[1]]
    return result
