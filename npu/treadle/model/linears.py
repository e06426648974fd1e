"""Finds and changes the `Linear`s that a model is made of."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from treadle.model.layers.kind import Declared
from treadle.model.parameters import Linear, MatrixSpec, Part

Model = TypeVar("Model", bound=Declared)


def linears(model: Declared) -> list[Linear]:
    """Each once."""
    matrices = (each for each in model.weights() if isinstance(each, MatrixSpec))
    return list(dict.fromkeys(part.linear for matrix in matrices for parts in matrix.stack for part in parts))


def map_linears(model: Model, change: Callable[[Linear], Linear]) -> Model:
    def mapped(value: Any) -> Any:
        if isinstance(value, Linear):
            return change(value)
        if type(value) in (list, tuple):
            return type(value)(map(mapped, value))
        if not isinstance(value, Declared | MatrixSpec | Part):
            return value
        return dataclasses.replace(value, **{f.name: mapped(getattr(value, f.name)) for f in dataclasses.fields(value)})

    changed: Model = mapped(model)
    return changed
