"""A tensor's checksum, as a manifest records it."""

import zlib

import torch
import xxhash

_BLOCK_BYTES = 4096


def checksum(tensor: torch.Tensor) -> str:
    """XXH3 of the dtype, the shape and the bytes."""
    digest = xxhash.xxh3_64(_description(tensor))
    digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def matches(tensor: torch.Tensor, recorded: str | int | None) -> bool:
    return recorded == (_block_sums(tensor) if isinstance(recorded, int) else checksum(tensor))


def _block_sums(tensor: torch.Tensor) -> int:
    """What checkpoints up to version 2 and engines up to version 3 record. It misses a swap inside a block."""
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    whole = len(data) // _BLOCK_BYTES * _BLOCK_BYTES
    sums = data[:whole].view("<u8").reshape(-1, _BLOCK_BYTES // 8).sum(axis=1)
    return zlib.crc32(_description(tensor) + sums.tobytes() + data[whole:].tobytes())


def _description(tensor: torch.Tensor) -> bytes:
    return f"{tensor.dtype}{list(tensor.shape)}".encode()
