"""Number formats, defined in plain torch. Each is one module, and belongs to a matrix and not to a model."""

from typing import NamedTuple

from torch import Tensor

from treadle.weights.formats.int4 import Int4Weight
from treadle.weights.formats.int8 import Int8Weight, Rotated
from treadle.weights.formats.quantized import Format, Kept, Quantized

__all__ = [
    "FORMATS",
    "SCHEMES",
    "Format",
    "Int4Weight",
    "Int8Weight",
    "Kept",
    "Quantized",
    "Rotated",
    "Scheme",
    "Weight",
]

Weight = Tensor | Quantized
FORMATS: tuple[type[Rotated], ...] = (Int8Weight, Int4Weight)
"""Treadle's own, which it rounds to and stores. Those of other programs are in blocks.py."""


class Scheme(NamedTuple):
    """Which format a `--quant` gives to which matrix. None is floats."""

    layers: Format | None
    head: Format | None
    embedding: Format | None


# The vocabulary's two matrices lose the most in four bits.
SCHEMES = {
    "none": Scheme(None, None, None),
    "int8": Scheme(Int8Weight, Int8Weight, None),
    "int4": Scheme(Int4Weight, Int8Weight, Int8Weight),
}
