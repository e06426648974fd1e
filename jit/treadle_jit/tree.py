"""Module trees: copies to work on, the places where they hold tensors, and putting things back afterwards."""

import contextlib
import copy
import random
import types
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)

# torch's recurrent layers keep lists of their own parameters, and make them again when one is replaced.
DERIVED_ATTRIBUTES = ("_flat_weights", "_flat_weight_refs")


class Slot(NamedTuple):
    """A place where a module holds a tensor: a parameter, a buffer or a plain attribute."""

    path: str
    holder: dict[str, Any]
    key: str


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def label(path: str, module: nn.Module) -> str:
    """How messages name a module."""
    return f"{f'module {path!r}' if path else 'the root module'} ({type(module).__name__})"


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, lists a child under every name that it has."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def slots(root: nn.Module) -> list[Slot]:
    return [
        Slot(join(path, key), holder, key)
        for path, module in root.named_modules()
        for holder in (module._parameters, module._buffers, vars(module))
        for key, value in holder.items()
        if isinstance(value, torch.Tensor)
    ]


def named_tensors(root: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers, under every name that they have."""
    return dict([*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)])


def assign(root: nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    """Replaces the parameters and buffers of these names, even in TorchScript modules."""
    for path, child in root.named_modules(remove_duplicate=False):
        holders: list[Any] = [child._parameters, child._buffers]
        for holder in holders:
            for key in list(holder.keys()):
                if (name := join(path, key)) in tensors:
                    holder[key] = tensors[name]


def mirror(root: M) -> M:
    """A tree of new module objects that hold the same tensors. Shared children stay shared.

    Children and attributes can be replaced in it without touching `root`. TorchScript modules are not copied.
    """
    twins = {
        module: object.__new__(type(module))
        for module in root.modules()
        if not isinstance(module, torch.jit.ScriptModule)
    }

    def twin_of(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return twins.get(value, value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, twin_of(value.__self__))
        return copy.copy(value) if isinstance(value, dict | list | set) else value

    for module, twin in twins.items():
        state = dict(vars(module))
        # Compiled code that an earlier `optimize` or `Module.compile` installed would still run the original.
        state.pop("_compiled_call_impl", None)
        if "forward" in state:
            state["forward"] = getattr(state["forward"], "eager_forward", state["forward"])
        vars(twin).update({name: twin_of(value) for name, value in state.items()})
        twin._modules.update({name: twin_of(child) for name, child in children(module)})
    return cast(M, twins.get(root, root))


def scratch(root: M) -> M:
    """A mirror with its own copy of every tensor, for code that may write to them."""
    twin = mirror(root)
    copies: dict[int, torch.Tensor] = {}
    for slot in slots(twin):
        if not isinstance(slot.holder, dict):
            continue  # A TorchScript module, which the mirror shares.
        tensor = slot.holder[slot.key]
        if id(tensor) not in copies:
            clone = tensor.detach().clone()
            copies[id(tensor)] = (
                nn.Parameter(clone, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else clone
            )
        slot.holder[slot.key] = copies[id(tensor)]
    return twin


@contextlib.contextmanager
def holding(places: list[Slot], tensors: Any) -> Iterator[None]:
    """Puts other tensors in the slots for the length of the block."""
    before = [slot.holder[slot.key] for slot in places]
    try:
        for slot, tensor in zip(places, tensors, strict=True):
            slot.holder[slot.key] = tensor
        yield
    finally:
        for slot, tensor in zip(places, before, strict=True):
            slot.holder[slot.key] = tensor


@contextlib.contextmanager
def preserved(root: nn.Module) -> Iterator[None]:
    """Undoes what running `root` may do to its buffers and training flags, the generators and the default dtype."""
    flags = [(module, module.training) for module in root.modules() if hasattr(module, "training")]
    places = slots(root)
    tensors = [slot.holder[slot.key] for slot in places]
    buffers = [(tensor, tensor.detach().clone()) for tensor in tensors if not isinstance(tensor, nn.Parameter)]
    python_state, dtype = random.getstate(), torch.get_default_dtype()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus), torch.set_grad_enabled(torch.is_grad_enabled()), holding(places, tensors):
            yield
    finally:
        random.setstate(python_state)
        torch.set_default_dtype(dtype)
        for module, flag in flags:
            module.training = flag
        for buffer, value in buffers:
            if not identical(buffer, value):
                buffer.data.resize_as_(value).copy_(value)


def identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Equality in which NaN equals NaN."""
    if one.is_meta:
        return True
    one, other = one.to_dense(), other.to_dense()
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())
