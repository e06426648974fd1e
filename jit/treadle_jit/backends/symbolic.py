"""A module as a function in which sizes stay symbolic, even where its code was not written for tracers."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle_jit.backends.interpreter import interpret, interpret_children
from treadle_jit.function import Function
from treadle_jit.job import Job

_LEFT_ALONE = {"torch", "treadle_jit", *sys.stdlib_module_names}


def function(job: Job) -> Callable[..., tuple[Tensor, ...]]:
    """`job.function`, for make_fx and torch.export."""
    plain = Function(job.module, job.layout)
    interpret_children(plain.module)
    classes = {cls for module in job.module.modules() for cls in type(module).__mro__}
    packages = {str(cls.__module__).partition(".")[0] for cls in classes} - _LEFT_ALONE

    def call(*tensors: Tensor) -> tuple[Tensor, ...]:
        with contextlib.suppress(TypeError), _replaced(plain.module, packages):
            return plain(*tensors)
        return plain(*tensors)  # Such code as `dtype=int` needs the real one.

    return call


class _KeepsSymbols(type):
    def __call__(cls, value: Any = 0, /, *args: Any, **kwargs: Any) -> Any:
        return value if isinstance(value, torch.SymInt) else int(value, *args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int)


class _Int(int, metaclass=_KeepsSymbols):
    pass


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)


_BUILTINS = {"int": _Int, "len": _len}


@contextlib.contextmanager
def _replaced(root: nn.Module, packages: set[str]) -> Iterator[None]:
    """`int(size)`, `len(tensor)` and scripted functions make sizes plain numbers, so these packages get others."""
    scopes = [vars(module) for name, module in list(sys.modules.items()) if module and name.split(".")[0] in packages]
    shadows = [(scope, name) for scope in scopes for name in _BUILTINS if name not in scope]
    scripted = [
        (scope, name, value)
        for scope in (*scopes, *map(vars, root.modules()))
        for name, value in scope.items()
        if type(value) is torch.jit.ScriptFunction
    ]
    try:
        for scope, name in shadows:
            scope[name] = _BUILTINS[name]
        for scope, name, value in scripted:
            scope[name] = functools.partial(interpret, value)
        yield
    finally:
        for scope, name in shadows:
            scope.pop(name, None)
        for scope, name, value in scripted:
            scope[name] = value
