"""Watches one eager call, to learn whether compiled code could stand in for it."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle_jit import examples, tree
from treadle_jit.examples import CONSTANT_TYPES, Layout
from treadle_jit.function import tensors_in

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass(frozen=True)
class Findings:
    obstacle: str | None  # What the call does besides computing its result from its arguments and weights.
    differentiates: bool  # Whether it calls autograd itself.
    differentiable: list[bool]  # For each tensor of the result.


def probe(module: nn.Module, layout: Layout, inputs: list[Tensor]) -> Findings:
    try:
        return _probe(module, layout, inputs, autograd=True)
    except RuntimeError:  # Some modules run only under `no_grad`.
        return _probe(module, layout, inputs, autograd=False)


def _probe(module: nn.Module, layout: Layout, inputs: list[Tensor], autograd: bool) -> Findings:
    twin, arguments = tree.scratch(module), examples.fresh(inputs)
    args, kwargs = layout.fill(arguments)
    watcher = _Watcher({id(slot.holder[slot.key]) for slot in tree.slots(twin)}, module)
    values = [(slot, slot.holder[slot.key].detach().clone()) for slot in tree.slots(twin)]
    attributes, generators = _attributes(twin), _generators()
    with tree.preserved(twin), torch.set_grad_enabled(autograd):
        with watcher:
            result = twin(*args, **kwargs)
        drew = _generators() != generators
        changed = [name for name, _ in _attributes(twin).items() ^ attributes.items()]
        changed += [slot.path for slot, value in values if not tree.identical(slot.holder[slot.key], value)]

    hooked = [path for path, child in module.named_modules() if any(getattr(child, hooks) for hooks in HOOKS)]
    opaque = layout.opaque + Layout.of(result)[0].opaque
    informative = any(tensor.to_dense().isfinite().any() for tensor in tensors_in(result))
    obstacles = [
        *(f"it takes or returns a {name}, which compilers cannot see into" for name in opaque),
        *(f"{repr(path) if path else 'it'} has hooks, which compiled code would skip" for path in hooked),
        *(["it draws random numbers; call .eval() if that is dropout"] if drew else []),
        *(f"each call may change {name!r}" for name in sorted(changed)),
        *(["it writes to its arguments"] if not all(map(tree.identical, arguments, inputs)) else []),
        *(["it uses a weight that is held outside its tree or in a closure"] if watcher.saw_outsider else []),
        *([] if informative else ["it returns no finite number for the example, so agreement would prove nothing"]),
    ]
    differentiable = [tensor.requires_grad for tensor in tensors_in(result)]
    return Findings(next(iter(obstacles), None), watcher.saw_autograd, differentiable)


class _Watcher(TorchFunctionMode):
    def __init__(self, own: set[int], original: nn.Module) -> None:
        super().__init__()
        self._own = own
        self._originals = {id(slot.holder[slot.key]) for slot in tree.slots(original)}
        self.saw_autograd = self.saw_outsider = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_autograd |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        for tensor in tensors_in((args, kwargs)):
            if id(tensor) not in self._own:
                self.saw_outsider |= isinstance(tensor, nn.Parameter) or id(tensor) in self._originals
        return func(*args, **(kwargs or {}))


def _attributes(root: nn.Module) -> dict[str, object]:
    def state(value: object) -> object:
        if type(value) in CONSTANT_TYPES:
            return repr(value)
        return id(value), len(value) if isinstance(value, list | dict | set) else None

    return {
        tree.join(path, name): state(value)
        for path, module in root.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
        for name, value in (vars(module) | module._buffers).items()
        if name not in tree.DERIVED_ATTRIBUTES
    }


def _generators() -> object:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), [state.tolist() for state in (torch.get_rng_state(), *gpus)]
