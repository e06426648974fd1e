"""Holds a dataclass of flags to its declarations, for callers in Python, whose values no parser has seen."""

import dataclasses
import math
import numbers
import typing
from typing import Any, Literal

from treadle_common.errors import UserError


def check_fields(options: Any) -> None:
    for field in dataclasses.fields(options):
        name, value, choices = field.name, getattr(options, field.name), typing.get_args(field.type)
        if not field.metadata or (value is None and field.default is None):
            continue
        if typing.get_origin(field.type) is Literal and value not in choices:
            raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if field.type in (int, int | None, float):
            check_number(name, value, field.type is not float, *field.metadata["bounds"])


def check_number(name: str, value: Any, is_whole: bool, least: float | None = None, most: float | None = None) -> None:
    if is_whole and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise UserError(f"{name} must be a whole number, not {value!r}")
    if not (isinstance(value, numbers.Real) and -math.inf < value < math.inf):  # type: ignore[operator]
        raise UserError(f"{name} must be a finite number, not {value!r}")
    if least is not None and value < least:
        raise UserError(f"{name} must be at least {least}, not {value}")
    if most is not None and not value <= most:
        raise UserError(f"{name} must be at most {most}, not {value}")
