"""Padded batches of token ids, and their text."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from treadle_common.errors import UserError

Ids = Tensor | Sequence[int]


def remove_padding_left(tensor: Tensor, pad_id: int, *, lengths: Ids | None = None) -> list[Tensor]:
    """The rows of `[batch, tokens]` without their leading padding. Give `lengths` if a prompt may start with it."""
    if tensor.dim() != 2:
        raise UserError(f"remove_padding_left needs a [batch, tokens] tensor, not shape {list(tensor.shape)}")
    width = tensor.shape[1]
    kept = _each_row("lengths", ((tensor != pad_id).cumsum(1) > 0).sum(1) if lengths is None else lengths, len(tensor))
    if max(kept, default=0) > width:
        raise UserError(f"a length of {max(kept)} is more than the rows' {width} tokens")
    return [row[width - length :] for row, length in zip(tensor, kept, strict=True)]


def remove_eos_right(output_tensorlist: Iterable[Ids], eos_id: int | Iterable[int]) -> list[list[int]]:
    """Cuts each row after its first EOS, if it has one. The rows should hold generated tokens only."""
    ends = set(_integers(eos_id))
    return [row[: _find(row, ends) + 1] for row in map(_integers, output_tensorlist)]


def detokenize_outputs(
    generate_ids_list: Iterable[Ids],
    tokenizer: Any,
    input_lens: int | Ids,
    *,
    eos_id: int | Iterable[int] | None = None,
) -> list[str]:
    """Each row's text, from the end of its prompt up to its first EOS: `eos_id`, or else the tokenizer's.

    `input_lens` is one length for all the rows, or one for each.
    """
    rows = [_integers(row) for row in generate_ids_list]
    ends = set(_integers(getattr(tokenizer, "eos_token_id", None) if eos_id is None else eos_id))
    answers = (row[start:] for row, start in zip(rows, _each_row("input_lens", input_lens, len(rows)), strict=True))
    return [tokenizer.decode(answer[: _find(answer, ends)], skip_special_tokens=False) for answer in answers]


def _integers(values: Any) -> list[int]:
    """None, a number, a collection, an array or a tensor, as a list."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return [] if values is None else [int(value) for value in values] if isinstance(values, Iterable) else [values]


def _each_row(name: str, lengths: int | Ids, rows: int) -> list[int]:
    values = _integers(lengths)
    if len(values) == 1:
        values *= rows
    if len(values) != rows or min(values, default=0) < 0:
        raise UserError(f"{name} must hold a length of 0 or more for each of the {rows} rows, not {values}")
    return values


def _find(row: list[int], ends: set[int]) -> int:
    return next((index for index, token in enumerate(row) if token in ends), len(row))
