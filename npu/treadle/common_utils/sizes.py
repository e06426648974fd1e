"""Rounding sizes and addresses up."""

import numbers

from torch import Tensor

from treadle_common.errors import UserError


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UserError(f"{name} must be a whole number, {least} or more, not {value!r}")


def ceil_div(a: int, b: int) -> int:
    if b <= 0:
        raise UserError(f"the divisor must be above 0, not {b}")
    return -(-a // b)


def align_up(a: int, b: int) -> int:
    """The least multiple of `b` that is not below `a`."""
    return ceil_div(a, b) * b


def align_memory(tensor: Tensor, alignment: int, *, size: int | None = None) -> Tensor:
    """A view that starts on a multiple of `alignment` bytes, with `size` elements or all that are left."""
    require_count("alignment", alignment)
    if size is not None:
        require_count("size", size)
    if tensor.dim() != 1 or not tensor.is_contiguous():
        raise UserError(
            f"align_memory needs a contiguous 1-D tensor, not shape {list(tensor.shape)}, strides {tensor.stride()}"
        )
    width, first_gap = tensor.element_size(), -tensor.data_ptr() % alignment
    gaps = range(first_gap, first_gap + width * alignment, alignment)
    skipped = next((gap // width for gap in gaps if gap % width == 0), None)
    if skipped is None:
        raise UserError(f"none of this tensor's {width}-byte elements starts on a multiple of {alignment} bytes")
    if skipped + (size or 1) > len(tensor):
        raise UserError(
            f"aligning to {alignment} bytes skips {skipped} of {len(tensor)} elements, which leaves too few; "
            f"allocate {ceil_div(alignment, width)} more than are needed"
        )
    return tensor[skipped:][:size]
