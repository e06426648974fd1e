"""torch.compile. A tree made mostly of repeated blocks has each kind of block compiled once."""

import collections
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from treadle_jit import conditions
from treadle_jit.backends import capture
from treadle_jit.backends.interface import Backend, Compiled
from treadle_jit.function import Function
from treadle_jit.job import Job

_serial = itertools.count()


class TorchCompile(Backend):
    name = "torch_compile"
    least_seconds = 5.0

    def __init__(self, compiler: str | Callable[..., Any] = "inductor") -> None:
        self._compiler = compiler

    def compile(self, job: Job) -> Compiled:
        # A size that is new to it stalls the call for a compilation that nothing has checked. So it gets only the
        # examples' sizes, or any once they have shown it which dimensions vary.
        given = [job.sizes(case) for case in job.given]
        general = all(len({sizes[name] for sizes in given} - {1}) > 1 for name in given[0])
        condition = conditions.exactly(given)
        if general:  # Each combination of sizes of 0 and 1 is one more compilation.
            condition = "True" if len(given[0]) < 2 else f"min({', '.join(given[0])}) > 1 or {condition}"
        if job.findings.differentiates:
            flat = capture.without_autograd(job)
            return Compiled(
                functools.partial(self._compiled_call(), flat.result), conditions.both(flat.condition, condition)
            )
        function = Function(job.module, job.layout)
        for kind in _repeated_blocks(function.module) or [[function.module]]:
            call = self._compiled_call()
            for block in kind:
                vars(block)["_eager_forward"] = block.forward
                vars(block)["forward"] = functools.partial(call, block)
        return Compiled(function, condition)

    def _compiled_call(self) -> Callable[..., Any]:
        # Dynamo keeps compiled versions, their limit of 8 and the sizes that it has seen with the code object.
        code = _call.__code__.replace(co_name=f"treadle_jit_{next(_serial)}")
        return torch.compile(types.FunctionType(code, globals()), backend=self._compiler)


def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, "_eager_forward", module.forward)(*args, **kwargs)


def _repeated_blocks(root: nn.Module) -> list[list[nn.Module]]:
    """The outermost groups of like siblings, if they hold most of the weights. What lies between them stays eager."""

    def groups(parent: nn.Module) -> list[list[nn.Module]]:
        kinds = collections.defaultdict(list)
        for child in parent.children():
            if any(True for _ in child.children()) and not isinstance(child, torch.jit.ScriptModule):
                kinds[type(child), tuple(weight.shape for weight in child.parameters())].append(child)
        found = []
        for (kind, _), blocks in kinds.items():
            if len(blocks) > 1 and kind.forward is not nn.Module.forward:
                found.append(blocks)
            else:
                found += [group for block in blocks for group in groups(block)]
        return found

    def size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    found = groups(root)
    return found if 2 * sum(size(block) for blocks in found for block in blocks) > size(root) else []
