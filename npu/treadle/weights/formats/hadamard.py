"""Sylvester's Hadamard matrix, the rotation that spreads outliers before quantising."""

import torch


def hadamard(size: int, device: torch.device | str, normalize: bool = True) -> torch.Tensor:
    """Float32 `[size, size]` of 1 and -1, or orthonormal with `normalize`. `size` is a power of two."""
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], dim=1), torch.cat([matrix, -matrix], dim=1)])
    return matrix.div(size**0.5) if normalize else matrix
