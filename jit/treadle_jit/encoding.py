"""Nested values as JSON. The model's own containers become plain ones, as their classes will not be there to load."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from treadle_common.errors import UserError
from treadle_jit.examples import CONSTANT_TYPES


def is_plain(value: Any) -> bool:
    """Whether it comes back as it is."""
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    return all(map(is_plain, value)) if type(value) in (list, tuple) else type(value) in CONSTANT_TYPES


def encode(value: Any) -> Any:
    """A tensor is only marked, and comes back empty."""
    if isinstance(value, torch.Tensor):
        return {"tensor": None}
    if isinstance(value, Mapping):
        return {"dict": [[key, encode(item)] for key, item in value.items()]}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return {"list" if isinstance(value, list) else "tuple": [encode(item) for item in value]}
    if dataclasses.is_dataclass(value):
        return encode(vars(value))
    if not isinstance(value, CONSTANT_TYPES):
        raise UserError(f"cannot save a module that takes or returns a {type(value).__name__}")
    return value


def decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    [(kind, items)] = value.items()
    if kind == "dict":
        return {tuple(key) if isinstance(key, list) else key: decode(item) for key, item in items}
    return torch.empty(0) if kind == "tensor" else (list if kind == "list" else tuple)(map(decode, items))
