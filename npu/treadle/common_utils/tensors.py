"""Masks, rotations and FP8 weights."""

import torch
from torch import Tensor

from treadle.common_utils.sizes import ceil_div, require_count
from treadle.weights.formats import fp8
from treadle.weights.formats.hadamard import hadamard
from treadle_common.errors import UserError


def get_had_pow2(n: int, norm: bool = True) -> Tensor:
    """Sylvester's Hadamard matrix, bfloat16 `[n, n]`. It is on the NPU if torch_npu is loaded and finds one."""
    require_count("n", n)
    if n & (n - 1):
        raise UserError(f"n must be a power of two, not {n}")
    matrix = hadamard(n, "cpu", normalize=norm).bfloat16()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return matrix.to(accelerator if accelerator and accelerator.type == "npu" else torch.get_default_device())


def get_init_attn_mask(mask_length: int, device: torch.device | str, valid_len: int | None = None) -> Tensor:
    """Bool `[mask_length, mask_length]`, true where a position is hidden. The last `valid_len` rows hide nothing."""
    hidden = torch.ones(mask_length, mask_length, dtype=torch.bool, device=device).triu_(1)
    if valid_len is not None:
        if valid_len < 0:
            raise UserError(f"valid_len must be 0 or more, not {valid_len}")
        hidden[max(mask_length - valid_len, 0) :] = False
    return hidden


def get_decode_mask(mask_length: int, device: torch.device | str, position: int) -> Tensor:
    """Float `[1, mask_length]`, 1 where a position is visible: the opposite of `get_init_attn_mask`."""
    visible = torch.zeros(1, mask_length, device=device)
    visible[:, :position] = 1
    return visible


def weight_dequant(weight: Tensor, scale: Tensor, block_size: int = 128) -> Tensor:
    """Each square block of `[rows, columns]` times its scale, in the default dtype. Edge blocks may be partial."""
    require_count("block_size", block_size)
    if weight.dim() != 2:
        raise UserError(f"weight must be a matrix, not of shape {list(weight.shape)}")
    if list(scale.shape) != (blocks := [ceil_div(size, block_size) for size in weight.shape]):
        raise UserError(
            f"a {list(weight.shape)} weight in blocks of {block_size} needs a scale of shape {blocks}, "
            f"not {list(scale.shape)}"
        )
    return fp8.dequantize(weight, scale, (block_size, block_size)).to(torch.get_default_dtype())
