"""A digest of everything that decides what a module computes, except the values of its weights."""

import functools
import hashlib
import re
import sys
import types
from typing import Any

import numpy
import torch
from torch import Tensor, fx, nn

from treadle_jit.examples import CONSTANT_TYPES
from treadle_jit.signature import TensorType
from treadle_jit.tree import DERIVED_ATTRIBUTES

# Their code is covered by the versions of Python and torch.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "sympy", "scipy", "treadle_jit"}
_BOOKKEEPING = {*vars(nn.Module()), *DERIVED_ATTRIBUTES} - {"training", "_modules"}
_MAX_DEPTH = 60


def fingerprint(*values: object) -> str:
    digest = _Digest()
    digest.add(values, 0)
    return digest.hash.hexdigest()


class _Digest:
    """Follows attributes, methods, closures and the globals that code names, in an order that never varies."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256(f"{sys.version} {torch.__version__}".encode())
        self._seen: dict[int, tuple[int, object]] = {}  # Holds each object, so that its id is not reused.

    def add(self, value: Any, depth: int) -> None:
        if type(value) in CONSTANT_TYPES or isinstance(value, bytes | complex | range | torch.dtype | torch.device):
            self._write(repr(value))
        elif id(value) in self._seen:
            self._write(f"@{self._seen[id(value)][0]}")
        elif depth < _MAX_DEPTH:
            if not isinstance(value, tuple | frozenset):  # Whether equal ones are one object is an accident.
                self._seen[id(value)] = len(self._seen), value
            self._write(f"{type(value).__qualname__}(")
            try:
                parts = self._parts(value)
            except Exception:  # An object that resists. What a key misses, the check of a remembered choice catches.
                parts = []
            for part in parts:
                self.add(part, depth + 1)
            self._write(")")

    def _write(self, text: str) -> None:
        self.hash.update(text.encode(errors="backslashreplace") + b"\0")

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, Tensor):  # One that is no weight, and so becomes a constant in compiled code.
            data = value.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
            return [str(TensorType.of(value)), hashlib.sha256(data.data).hexdigest()]
        if isinstance(value, numpy.ndarray | numpy.generic):
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, nn.Module):
            return _module_parts(value)
        if isinstance(value, dict):
            return [part for item in value.items() for part in item]
        if isinstance(value, list | tuple):
            return [type(value), *iter(value)]  # e3nn has tuples that refuse `len`.
        if isinstance(value, set | frozenset):
            return sorted(re.sub(r" at 0x\w+", "", repr(item)) for item in value)  # Addresses vary by process.
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_names, value.co_varnames, value.co_consts]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, torch.jit.ScriptFunction):
            return [value.code]
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return _code_parts(value)
        if _in_library(type(value)) and not isinstance(value, types.SimpleNamespace):
            # Such as an operator, a cached function or a logger.
            return [str(getattr(value, "__name__", "")), getattr(value, "__wrapped__", None)]
        return [type(value), getattr(value, "__dict__", None)]


def _module_parts(module: nn.Module) -> list[Any]:
    def outline(holder: Any) -> list[Any]:
        return [
            (name, f"{TensorType.of(value)} {value.requires_grad}" if isinstance(value, Tensor) else value)
            for name, value in holder.items()
            if name not in _BOOKKEEPING
        ]

    weights = outline(module._parameters) + outline(module._buffers)
    if isinstance(module, torch.jit.ScriptModule):
        code = [module._c._get_method(name).code for name in module._c._method_names()]
        return [weights, code, getattr(module, "training", None), list(module._modules.items())]
    if isinstance(module, fx.GraphModule):
        tensors = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        return [weights, outline(tensors), module.code, type(module).forward, module.training, module._modules]
    return [weights, type(module), outline(vars(module))]


def _code_parts(value: Any) -> list[Any]:
    name = f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, type):
        # Python adds dunder entries to a class as it goes, such as `__slotnames__` when an instance is pickled.
        entries = [item for item in vars(value).items() if callable(item[1]) or not item[0].startswith("__")]
        return [name] if _in_library(value) else [name, entries, value.__bases__]
    if not isinstance(value, types.FunctionType):
        return [name]
    # A library's decorator may wrap the user's function.
    cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    if value.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return [name, [cell for cell in cells if isinstance(cell, types.FunctionType)]]
    names = _names(value.__code__)
    used = [value.__globals__[name] for name in names if name in value.__globals__]
    modules = [item for item in used + cells if isinstance(item, types.ModuleType)]
    for module in modules:  # The list grows, to follow `package.module.function`.
        if module.__name__.partition(".")[0] not in _LIBRARIES:
            members = [vars(module)[name] for name in names if name in vars(module)]
            used += members
            modules += [item for item in members if isinstance(item, types.ModuleType) and item not in modules]
    return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]


def _names(code: types.CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return list(dict.fromkeys([*code.co_names, *inner]))


def _in_library(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in _LIBRARIES
