"""TorchScript modules that can live in an ordinary tree: they pickle, deep-copy, and pass through torch.compile."""

import copy
import io
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._recursive import wrap_cpp_module
from torch.jit._script import RecursiveScriptModule
from torch.jit._trace import TopLevelTracedModule, TracedModule

from treadle_jit import tree
from treadle_jit.torchscript.quiet import quiet

_Tensors = dict[str, Tensor]
_Hidden = dict[str, set[str]]  # For each module's path, the buffers that state_dict leaves out.


class _Portable(nn.Module):
    # The same module in Python, outside the tree. Pickles leave it out, so that they load without its source.
    _python: tuple[nn.Module] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Neither torch.compile nor torch.export can see into TorchScript.
        if not torch.compiler.is_compiling() or self._python is None:
            return super().__call__(*args, **kwargs)
        (python,) = self._python
        if torch.compiler.is_dynamo_compiling():
            return python(*args, **kwargs)
        return torch.func.functional_call(python, tree.named_tensors(self), args, kwargs, tie_weights=False)

    def train(self, mode: bool = True) -> Any:
        for python in self._python or ():
            python.train(mode)
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        for python in self._python or ():
            tree.assign(python, tree.named_tensors(self))
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        archive = io.BytesIO()
        with quiet():
            torch.jit.save(self, archive)
        tensors = tree.named_tensors(self)
        # Tensors go through the outer pickler, which keeps them tied and applies `map_location` to them. The empty
        # one tells `_unpickle` where that put them, even for a module whose only tensors are constants in its code.
        marker = torch.empty(0, device=next(iter(tensors.values())).device if tensors else _constants_device(self))
        return _unpickle, (archive.getvalue(), marker, tensors, _hidden(self))

    def __deepcopy__(self, memo: Any) -> Any:
        return deep_copy(self, memo)


class Scripted(_Portable, RecursiveScriptModule):
    _disable_script_meta = True


class Traced(_Portable, TopLevelTracedModule):
    _disable_script_meta = True


def adopt(compiled: torch.jit.ScriptModule, source: nn.Module) -> nn.Module:
    """Makes `compiled` portable, with the state_dict keys of `source`, the Python module that it was made from."""
    result = _finish(compiled, _hidden(source))
    vars(result)["_python"] = (tree.mirror(source),)
    return result


def deep_copy(module: Any, memo: dict[int, Any]) -> nn.Module:
    """torch's own copy of a TorchScript module has non-leaf parameters, whose gradients land in the original."""
    with torch.no_grad():
        result = wrap_cpp_module(copy.deepcopy(module._c))
    tree.assign(result, copy.deepcopy(tree.named_tensors(module), memo))
    return _finish(result, _hidden(module))


def _unpickle(archive: bytes, marker: Tensor, tensors: _Tensors, hidden: _Hidden) -> nn.Module:
    """Users' pickles name this function: it must keep its module, name and arguments."""
    with quiet():
        module = torch.jit.load(io.BytesIO(archive), map_location=marker.device)
    tree.assign(module, tensors)
    return _finish(module, hidden)


def _finish(module: nn.Module, hidden: _Hidden) -> nn.Module:
    for path, child in module.named_modules(remove_duplicate=False):
        vars(child)["_non_persistent_buffers_set"] = set(hidden.get(path, ()))
    object.__setattr__(module, "__class__", Traced if isinstance(module, TracedModule) else Scripted)
    return module


def _hidden(root: nn.Module) -> _Hidden:
    return {path: set(child._non_persistent_buffers_set) for path, child in root.named_modules(remove_duplicate=False)}


def _constants_device(module: Any) -> torch.device:
    for name in module._c._method_names():
        graph = module._c._get_method(name).inlined_graph  # Its nodes die with it.
        for node in graph.findAllNodes("prim::Constant"):
            if node.hasAttribute("value") and node.kindOf("value") == "t" and node.t("value").dim():
                return torch.device(node.t("value").device)
    return torch.device("cpu")
