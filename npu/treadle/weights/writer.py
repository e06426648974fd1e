"""Writes safetensors a tensor at a time. The library's writer needs them all in memory at once."""

import json
from typing import Any, BinaryIO

import torch

from treadle.weights.checksum import checksum
from treadle.weights.tensors import DTYPES

_ALIGNMENT = 64  # A cache line, so that kernels can read an engine in place.
_HEADER_BYTES_EACH = 512


class TensorWriter:
    """Leaves room for the header, and fills it in at the end."""

    def __init__(self, file: BinaryIO, most_tensors: int) -> None:
        self.checksums: dict[str, str] = {}
        self._file = file
        self._header: dict[str, Any] = {}
        self._start = file.seek(most_tensors * _HEADER_BYTES_EACH)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """A name that comes again is a tensor that several matrices share."""
        if name in self.checksums:
            return
        tensor = tensor.contiguous()
        self.checksums[name] = checksum(tensor)
        self._append(name, tensor)
        if gap := -tensor.nbytes % _ALIGNMENT:
            # The format allows no holes.
            self._append(f"padding.{len(self._header)}", torch.zeros(gap, dtype=torch.uint8, device="cpu"))

    def finish(self) -> None:
        header = json.dumps(self._header, separators=(",", ":")).encode().ljust(self._start - 8)
        if len(header) > self._start - 8:
            raise OverflowError("the safetensors header outgrew its room")
        self._file.seek(0)
        self._file.write(len(header).to_bytes(8, "little") + header)

    def _append(self, name: str, tensor: torch.Tensor) -> None:
        at = self._file.tell() - self._start
        dtype = next(code for code, dtype in DTYPES.items() if dtype == tensor.dtype)
        self._header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [at, at + tensor.nbytes]}
        self._file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
