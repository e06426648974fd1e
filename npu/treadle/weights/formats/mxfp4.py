"""MXFP4 weights, as gpt-oss and DeepSeek-V4 publish their experts."""

import torch

from treadle.weights.formats.blocks import BLOCK, GGUF_FORMATS, BlockWeight, pack_nibbles

FORMAT = GGUF_FORMATS["MXFP4"]
_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


def dequantize(values: torch.Tensor, scales: torch.Tensor, width: int) -> torch.Tensor:
    """Two values a byte, the low half first, and a power of two for each block. bfloat16 holds the result exactly."""
    levels = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], dtype=torch.bfloat16, device="cpu")
    blocks = torch.cartesian_prod(levels, levels).flip(1)[values.view(torch.uint8).int()].view(*scales.shape, BLOCK)
    powers = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    return (blocks * powers.bfloat16()[..., None]).flatten(-2)[..., :width].contiguous()


def as_blocks(values: torch.Tensor, scales: torch.Tensor) -> BlockWeight:
    """The same levels and powers, as GGUF lays them out."""
    pairs = values.view(torch.uint8).view(*scales.shape, BLOCK // 2)
    levels = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    powers = scales if scales.dtype == torch.uint8 else scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    return FORMAT(torch.cat([powers[..., None], pack_nibbles(levels)], -1))
