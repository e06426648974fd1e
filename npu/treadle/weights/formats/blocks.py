"""The formats of other programs, which keep their own levels and scales. kernels/formats/blocks.h reads them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from treadle.weights.formats.quantized import Quantized

BLOCK = 32


@dataclass(frozen=True)
class BlockWeight(Quantized):
    """A row is a sequence of *spans*, each with `block` weights. Unless a subclass says otherwise, they are GGUF's."""

    stored_bytes: ClassVar[int]
    """Of a span in `spans`. In the kernels' panels its scales may take a few more."""
    spans: Tensor
    """uint8 `[..., rows, spans, stored_bytes]`"""
    order: Tensor | None = None
    """int32 `[width]`: the input that each stored column meets, if that is not its own."""

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, spans=self.spans[rows])

    def columns(self, columns: slice) -> Self:
        return replace(self, spans=self.spans[..., columns.start // self.block : columns.stop // self.block, :])

    def restored(self, width: int) -> Tensor:
        stored = self._floats()
        return stored if self.order is None else stored[..., self.order.argsort()]

    def _floats(self) -> Tensor:
        return dequantize(self.spans.flatten(-2), self.name)


@dataclass(frozen=True)
class AffineWeight(BlockWeight):
    """`(level - zero) * scale`, as GPTQ, AWQ and compressed-tensors have it.

    A span starts with a float32 scale whose lowest byte is the zero. Its nibbles lie as Q4_0's do.
    """

    bits: ClassVar[int]

    @classmethod
    def of(cls, levels: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None = None) -> Self:
        """From uint8 `[rows, width]`, and a scale and a zero for each span."""
        headers = (scales.float().view(torch.int32) + 128) & -256 | zeros.int()
        spans = torch.unflatten(pack_nibbles(levels) if cls.bits == 4 else levels, -1, (headers.shape[-1], -1))
        return cls(torch.cat([headers.reshape(-1, 1).view(torch.uint8).view(*headers.shape, 4), spans], -1), order)

    def unpacked(self) -> tuple[Tensor, Tensor]:
        """The int32 headers, `[..., rows, spans, 1]`, and the uint8 levels, `[..., rows, spans, block]`."""
        headers, levels = self.spans[..., :4].contiguous().view(torch.int32), self.spans[..., 4:]
        return headers, unpack_nibbles(levels) if self.bits == 4 else levels

    def _floats(self) -> Tensor:
        headers, levels = self.unpacked()
        return ((levels - (headers & 255)) * (headers & -256).view(torch.float32)).flatten(-2)


def pack_nibbles(levels: Tensor) -> Tensor:
    """The first half of each block goes into the low nibbles."""
    low, high = torch.unflatten(levels, -1, (-1, 2, BLOCK // 2)).unbind(-2)
    return (low | high << 4).flatten(-2)


def unpack_nibbles(packed: Tensor) -> Tensor:
    pairs = torch.unflatten(packed, -1, (-1, BLOCK // 2))
    return torch.cat([pairs & 15, pairs >> 4], -1).flatten(-2)


def dequantize(rows: Tensor, type_name: str) -> Tensor:
    """Float32, from the bytes of any GGUF type's rows."""
    import gguf  # Most models never need it.

    return torch.from_numpy(gguf.quants.dequantize(rows.numpy(), gguf.GGMLQuantizationType[type_name]))


def _format(base: type[BlockWeight], name: str, block: int, stored: int, packed: int, **more: int) -> Any:
    sizes = {"block": block, "stored_bytes": stored, "bytes_per_weight": packed / block}
    return type(name, (base,), {"name": name, **sizes, **more})


# The weights in a span, and its bytes in a file and in a panel.
_GGUF_SPANS = {
    "Q4_0": (32, 18, 18),
    "Q5_0": (32, 22, 22),
    "Q8_0": (32, 34, 34),
    "Q4_K": (256, 144, 148),
    "Q5_K": (256, 176, 180),
    "Q6_K": (256, 210, 210),
    "IQ4_NL": (32, 18, 18),
    "IQ4_XS": (256, 136, 138),
    "MXFP4": (32, 17, 18),
}
GGUF_FORMATS: dict[str, type[BlockWeight]] = {
    name: _format(BlockWeight, name, *sizes) for name, sizes in _GGUF_SPANS.items()
}
AFFINE_FORMATS: list[type[AffineWeight]] = [
    _format(AffineWeight, f"W{bits}_G{block}", block, 4 + block * bits // 8, 4 + block * bits // 8, bits=bits)
    for bits, block in [(4, 128), (4, 32), (8, 64)]
]
"""The smaller first."""
