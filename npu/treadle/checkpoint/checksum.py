"""A tensor's checksum, as a manifest records it."""

import zlib

import torch

_BLOCK_BYTES = 4096


def checksum(tensor: torch.Tensor) -> int:
    """CRC-32 of the dtype, the shape, each block's 64-bit sum and the last bytes. Summing runs at memory's speed."""
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    whole = len(data) // _BLOCK_BYTES * _BLOCK_BYTES
    sums = data[:whole].view("<u8").reshape(-1, _BLOCK_BYTES // 8).sum(axis=1)
    return zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode() + sums.tobytes() + data[whole:].tobytes())
