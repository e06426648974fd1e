"""How quantised weights lie on the device, and how a kernel reads them.

Every format becomes a *code* of 4 or 8 bits for each weight, and a scale for each group. Codes lie in 16-bit words,
and eight words make a *run*, which one thread loads at once. Bits `p * BITS` and up of a run's words are its *plane*
`p`, and hold its weights `8p` to `8p + 7`. So a plane has the shape of the words, and no value changes threads.

Converting an integer to a float is too slow to keep up with the memory. A code's bits are therefore only masked, and
read as a float32, which is tiny but exact. A power of two makes up for that, on whichever side has fewer numbers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.weights.formats import Format, Int4Weight, Int8Weight, Quantized, int4, mxfp4
from treadle.weights.formats.blocks import AffineWeight, BlockWeight, unpack_nibbles
from treadle.weights.formats.fp8 import Fp8Weight

RUN = tl.constexpr(8)
LIFT = tl.constexpr(2.0**64)
"""A `plane`, times its `boost`, times this, is the codes' values. The whole factor would not fit a float32."""


class Encoding(NamedTuple):
    """A kernel takes the fields as constants. For floats, a word is a weight."""

    BITS: int = 0
    GROUP: int = 1
    IS_FLOAT: bool = False
    """Whether a code is E4M3 or E2M1, and not an unsigned level."""

    @property
    def planes(self) -> int:
        return 16 // self.BITS if self.BITS else 1


def encoding_of(format: Format | None) -> Encoding:
    if format is None:
        return Encoding()
    if issubclass(format, AffineWeight):
        return Encoding(format.bits, format.block)
    own: dict[Format, Encoding] = {
        Int8Weight: Encoding(8, format.block),
        Int4Weight: Encoding(4, int4.HALF),
        Fp8Weight: Encoding(8, format.block, True),
        mxfp4.FORMAT: Encoding(4, format.block, True),
    }
    return own[format]


def encode(weight: Quantized) -> dict[str, Tensor]:
    """By row: `weight`, the int16 words of whole groups; `scales`; and for int4 `units`, a factor of the whole row.

    An int32 scale is an `AffineWeight`'s header. With any other, a level's zero is the middle one.
    """
    if isinstance(weight, Int8Weight):
        codes, rest = weight.values.view(torch.uint8) ^ 128, {"scales": weight.scales}
    elif isinstance(weight, Int4Weight):
        # Each half gets its levels together, and the rotation puts the inputs in the same order.
        codes, rest = int4.halves(weight.unpacked()), {"scales": weight.scales.flatten(1), "units": weight.units}
    elif isinstance(weight, Fp8Weight):
        codes, rest = weight.values.view(torch.uint8), {"scales": weight.scales}
        codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % weight.block))
    elif isinstance(weight, AffineWeight):
        headers, codes = weight.unpacked()
        rest = {"scales": headers[..., 0]}
    else:
        assert isinstance(weight, BlockWeight)
        powers = weight.spans[..., 0].to(torch.int16) << 7  # As a bfloat16's exponent.
        codes, rest = unpack_nibbles(weight.spans[..., 1:]), {"scales": powers.view(torch.bfloat16)}
    encoding = encoding_of(type(weight))
    planes = codes.reshape(len(codes), -1, encoding.planes, RUN.value).mT
    pairs = planes if encoding.BITS == 8 else planes[..., ::2] | planes[..., 1::2] << 4
    return {"weight": pairs.flatten(1).view(torch.int16), **rest}


@triton.jit
def plane(words: tl.tensor, PLANE: tl.constexpr, BITS: tl.constexpr, IS_FLOAT: tl.constexpr) -> tl.tensor:
    """`words` are widened to int32."""
    if not IS_FLOAT:
        bits = words & (((1 << BITS) - 1) << (BITS * PLANE))
    elif BITS == 8:  # The sign goes to the top, and the exponent to the low end of a float32's.
        bits = ((words << (24 - 8 * PLANE)) >> 4) & -0x78100000
    else:
        bits = ((words << (28 - 4 * PLANE)) >> 6) & -0x7E400000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def boost(x: tl.tensor, PLANE: tl.constexpr, BITS: tl.constexpr, IS_FLOAT: tl.constexpr) -> tl.tensor:
    POWER: tl.constexpr = (120 if BITS == 8 else 126) if IS_FLOAT else 149 - BITS * PLANE
    return x * (2.0 ** (POWER - 64))


@triton.jit
def scale_and_zero(stored: tl.tensor, BITS: tl.constexpr, IS_FLOAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if stored.dtype == tl.int32:
        scale, zero = (stored & -256).to(tl.float32, bitcast=True), (stored & 255).to(tl.float32)
    else:
        scale, zero = stored.to(tl.float32), tl.full(stored.shape, 0 if IS_FLOAT else 1 << (BITS - 1), tl.float32)
    return scale, zero


@triton.jit
def restored(
    words: tl.tensor, stored: tl.tensor, PLANE: tl.constexpr, BITS: tl.constexpr, IS_FLOAT: tl.constexpr
) -> tl.tensor:
    """A plane's weights in float32, from its words and each one's stored scale."""
    scale, zero = scale_and_zero(stored, BITS, IS_FLOAT)
    values = boost(plane(words.to(tl.int32), PLANE, BITS, IS_FLOAT), PLANE, BITS, IS_FLOAT)
    return values * (scale * LIFT) - zero * scale
