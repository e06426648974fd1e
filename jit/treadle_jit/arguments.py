"""A call's arguments by name, so that keywords, positions and defaults that mean the same call are taken as one."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch import nn

from treadle_jit.examples import Layout

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Parameters:
    """What a `forward` declares. `defaults` has only the plain ones."""

    positional: Sequence[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        try:
            declared = inspect.signature(module.forward).parameters.values()
        except ValueError:  # A built-in function, such as `forward = torch.tanh`.
            return cls()
        positional = [each.name for each in declared if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        layouts = [(each, Layout.of(each.default)[0]) for each in declared]
        return cls(positional, {each.name: each.default for each, form in layouts if not (form.names or form.opaque)})

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, in the call's order, and then the defaults that it leaves out."""
        names = [*self.positional, *(f"argument {index + 1}" for index in range(len(self.positional), len(args)))]
        bound = dict(zip(names, args, strict=False))
        if twice := bound.keys() & kwargs.keys():
            raise ValueError(f"{min(twice)} is given twice")
        bound |= kwargs
        return bound | {name: default for name, default in self.defaults.items() if name not in bound}


class Arguments:
    """The form of an example call.

    Attributes:
        layout: that of its `(args, kwargs)`.
        names: how messages name each of its tensors, such as "data['ptr']".
    """

    def __init__(self, layout: Layout, parameters: Parameters) -> None:
        self.layout, self.parameters = layout, parameters
        bound = parameters.bind(*layout.blank())
        self._layouts = {name: Layout.of(value)[0] for name, value in bound.items()}
        self.names = [name + path for name, form in self._layouts.items() for path in form.names]

    def take(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """What a call has in the places of the example's tensors. Raises ValueError if the rest of it differs."""
        with contextlib.suppress(ValueError):
            return self.layout.take((args, kwargs))
        bound = self.parameters.bind(args, kwargs)
        _same_keys("the call", bound, self._layouts)
        leaves = []
        for name, layout in self._layouts.items():
            try:
                leaves += layout.take(bound[name])
            except ValueError as error:
                value, example = bound[name], layout.blank()
                if isinstance(value, Mapping) and isinstance(example, Mapping):
                    _same_keys(name, value, example)
                if layout.spec.is_leaf():
                    shown = repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
                    raise ValueError(f"the example had {name}={example!r}, not {shown}") from error
                raise ValueError(f"{name} differs from the example's in its structure or its constants") from error
        return leaves


def _same_keys(what: str, given: Mapping[Any, Any], example: Mapping[Any, Any]) -> None:
    for key in (*example, *given):
        if key not in given:
            raise ValueError(f"{what} lacks {key!r}, which the example had")
        if key not in example:
            raise ValueError(f"{what} has {key!r}, which the example lacked")
