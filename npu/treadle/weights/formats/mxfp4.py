"""MXFP4 weights, as gpt-oss and DeepSeek-V4 publish their experts."""

import torch

BLOCK = 32
_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


def dequantize(values: torch.Tensor, scales: torch.Tensor, width: int) -> torch.Tensor:
    """Two values a byte, the low half first, and a power of two for each block. bfloat16 holds the result exactly."""
    levels = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], dtype=torch.bfloat16, device="cpu")
    blocks = torch.cartesian_prod(levels, levels).flip(1)[values.view(torch.uint8).int()].view(*scales.shape, BLOCK)
    powers = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    return (blocks * powers.bfloat16()[..., None]).flatten(-2)[..., :width].contiguous()
