"""What `load` returns: a tree with the source's weights and plain attributes, whose root runs the saved code."""

import functools
import io
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle_common.errors import UserError
from treadle_jit import encoding, tree
from treadle_jit.backends.interface import Run
from treadle_jit.dispatch import Weights, result_builder
from treadle_jit.examples import Layout
from treadle_jit.signature import Signature, WrongType
from treadle_jit.torchscript.quiet import quiet

Outline = dict[str, Any]


def outline(root: nn.Module) -> Outline:
    """The tree as JSON, in which a tensor is its index among the weights."""
    indices = {slot.path: index for index, slot in enumerate(tree.slots(root))}
    paths = {module: path for path, module in root.named_modules()}

    def describe(module: nn.Module) -> Outline:
        path, public = paths[module], {name: value for name, value in vars(module).items() if not name.startswith("_")}
        return {
            kind: {key: indices[tree.join(path, key)] for key, value in holder.items() if isinstance(value, Tensor)}
            for kind, holder in _holders(module).items()
        } | {
            "transient": sorted(module._non_persistent_buffers_set),
            "attributes": {name: encoding.encode(value) for name, value in public.items() if encoding.is_plain(value)},
            "children": {name: describe(child) for name, child in tree.children(module)},
        }

    return describe(root)


def bare_outline(count: int) -> Outline:
    """For a file that names none of its weights."""
    nothing: Outline = {kind: {} for kind in ("parameters", "buffers", "transient", "attributes", "children")}
    return nothing | {"tensors": {f"_weight_{index}": index for index in range(count)}}


def _holders(module: nn.Module) -> dict[str, Any]:
    return {"parameters": module._parameters, "buffers": module._buffers, "tensors": vars(module)}


class Script:
    """The whole tree in TorchScript, stored without its weights, and read when it is first needed."""

    def __init__(self, archive: bytes | None) -> None:
        self.archive = archive

    @functools.cached_property
    def _module(self) -> Any:
        with quiet():
            return torch.jit.load(io.BytesIO(self.archive or b""))

    def call(self, path: str, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = dict(self._module.named_modules(remove_duplicate=False))[path] if path else self._module
        tree.assign(module, tree.named_tensors(part))
        with torch.enable_grad():  # For forces. No weight requires grad, so other modules record nothing.
            return module(*args, **kwargs)


class Part(nn.Module):
    """One module of the source. It adds the places of its weights to `slots`, by their index.

    Its own attributes have mangled names, which none of the source's can be.
    """

    def __init__(
        self, path: str, described: Outline, weights: Sequence[Tensor], script: Script, slots: dict[int, tree.Slot]
    ) -> None:
        super().__init__()
        self.__path, self.__script = path, script
        vars(self).update({name: encoding.decode(value) for name, value in described["attributes"].items()})
        self._non_persistent_buffers_set.update(described["transient"])
        for kind, holder in _holders(self).items():
            for key, index in described[kind].items():
                holder[key] = nn.Parameter(weights[index], False) if kind == "parameters" else weights[index]
                slots.setdefault(index, tree.Slot(tree.join(path, key), holder, key))
        for name, child in described["children"].items():
            self._modules[name] = Part(tree.join(path, name), child, weights, script, slots)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.__script.archive is None:
            raise UserError(f"{self.__path} cannot be called alone, because the file holds no TorchScript of the model")
        return self.__script.call(self.__path, self, args, kwargs)


class Loaded(Part):
    """A saved module, for inference."""

    def __init__(
        self,
        described: Outline,
        weights: Sequence[Tensor],
        script: Script,
        run: Run,
        signature: Signature,
        output: Layout,
    ) -> None:
        slots: dict[int, tree.Slot] = {}
        super().__init__("", described, weights, script, slots)
        self.__script = script
        self.__weights = Weights([slots[index] for index in range(len(weights))])
        self.__run, self.__signature, self.__result, self.__warned = run, signature, result_builder(output), False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (views := self.__weights.views(self.__weights.present())) is None:
            raise UserError("a loaded module's weights must keep the dtype, device and shape that they were saved with")
        try:
            inputs = self.__signature.admit(args, kwargs)
        except ValueError as refusal:
            return self._uncompiled(refusal, args, kwargs)
        return self.__result(self.__run(*views, *[t.detach() if t.requires_grad else t for t in inputs]))

    def _uncompiled(self, refusal: ValueError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.__script.archive is None or isinstance(refusal, WrongType):
            raise UserError(str(refusal)) from None
        try:
            result = self.__script.call("", self, args, kwargs)
        except (RuntimeError, torch.jit.Error) as error:
            raise UserError(str(refusal)) from error
        if not self.__warned:
            self.__warned = True
            warnings.warn(f"a loaded module runs as plain TorchScript, which may be slower: {refusal}", stacklevel=1)
        return result

    def extra_repr(self) -> str:
        return str(self.__signature)
