"""The `forward` of an optimised module: compiled code for the calls that it was checked for, eager for the rest."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from treadle_jit import tree
from treadle_jit.backends.interface import Run
from treadle_jit.examples import CONSTANT_TYPES, Layout
from treadle_jit.job import Job
from treadle_jit.probe import HOOKS
from treadle_jit.signature import Signature, TensorType


@dataclass(frozen=True)
class Program:
    """Compiled code, and what it takes to call it in a module's place."""

    run: Run
    signature: Signature
    job: Job
    pays_under_autograd: bool = True  # For a tiny module, keeping gradients available costs more than compiling saves.

    def install(self, module: nn.Module) -> nn.Module:
        vars(module)["forward"] = Dispatcher(module, self)
        return module


def result_builder(layout: Layout) -> Callable[[Sequence[Tensor]], Any]:
    """`layout.fill`, with short cuts for a lone tensor and a tuple of them."""
    places = tuple(range(len(layout.names)))
    filled = layout.fill(places)
    if type(filled) is tuple and filled == places and not layout.constants:
        return tuple
    return operator.itemgetter(0) if layout.spec.is_leaf() else layout.fill


class Watch:
    """Notices a change to what compiled code took as fixed: training flags, plain attributes, children and hooks."""

    def __init__(self, root: nn.Module) -> None:
        self._readers = []
        for module in root.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                names = [name for name, value in vars(module).items() if type(value) in CONSTANT_TYPES]
                names += ["_modules", *(() if module is root else HOOKS)]  # The root's hooks run outside `forward`.
                self._readers.append((operator.itemgetter(*names), vars(module)))
        self._expected = [
            tuple(value.copy() if isinstance(value, dict) else value for value in read(state))
            for read, state in self._readers
        ]
        # A bias that was None and now is not.
        self._vacant = [
            (holder, key)
            for module in root.modules()
            for holder in (module._parameters, module._buffers)
            for key, value in holder.items()
            if value is None
        ]

    def unchanged(self) -> bool:
        same = [read(state) for read, state in self._readers] == self._expected
        return same and all(holder[key] is None for holder, key in self._vacant)


class Weights:
    """The tensors in a tree's slots, which their owner may replace between calls."""

    def __init__(self, slots: Sequence[tree.Slot]) -> None:
        self._slots = [(slot.holder, slot.key) for slot in slots]
        self._types = [TensorType.of(weight) for weight in self.present()]
        self._views: list[Tensor] | None = None

    def present(self) -> list[Tensor]:
        return [holder[key] for holder, key in self._slots]

    def views(self, weights: list[Tensor]) -> list[Tensor] | None:
        """Plain contiguous views of them, or None if one has changed its shape, dtype or device."""
        if self._views is not None and all(map(Tensor.is_set_to, self._views, weights)):
            return self._views
        if [TensorType.of(weight) for weight in weights] != self._types:
            return None
        self._views = views = [weight.detach().contiguous() for weight in weights]
        return views


class Dispatcher:
    def __init__(self, module: nn.Module, program: Program) -> None:
        job = program.job
        self.eager_forward = module.forward
        # `inspect.signature` reads the first, and torch.export the second.
        self.__wrapped__, self.__code__ = module.forward, getattr(module.forward, "__code__", None)
        self._run, self._admit, self._job = program.run, program.signature.admit, job
        self._result, self._pays_under_autograd = result_builder(job.output), program.pays_under_autograd
        self._watch = Watch(module)
        self._weights = Weights(tree.slots(module))
        self._tracked = [tensor.requires_grad for tensor in (*job.weights(), *job.cases[0].inputs)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording = torch.is_grad_enabled()
        if torch.compiler.is_compiling() or (recording and not self._pays_under_autograd) or _transformed():
            return self.eager_forward(*args, **kwargs)
        try:
            inputs = self._admit(args, kwargs)
        except ValueError:
            return self.eager_forward(*args, **kwargs)
        try:
            weights = self._weights.present()
            views = self._weights.views(weights) if self._watch.unchanged() else None
        except (KeyError, RuntimeError, TypeError, ValueError):  # An attribute that is gone, or of another kind now.
            views = None
        if views is None:
            warnings.warn(
                f"{type(self._job.module).__name__} runs uncompiled: its mode, attributes, hooks or the types of its "
                "weights are not those that treadle_jit.optimize saw",
                stacklevel=1,
            )
            return self.eager_forward(*args, **kwargs)

        if not recording and not self._job.gradients:
            return self._result(self._run(*views, *[t.detach() if t.requires_grad else t for t in inputs]))
        tensors = weights + inputs
        tracked = [tensor.requires_grad for tensor in tensors]
        as_checked = tracked == self._tracked
        if self._job.gradients:
            if not (recording and as_checked):
                return self.eager_forward(*args, **kwargs)
            return self._result(self._run(*[tensor.contiguous() for tensor in tensors]))

        def run() -> Sequence[Tensor]:
            return self._run(*views, *[tensor.detach() for tensor in inputs])

        differentiable = self._job.findings.differentiable if as_checked else None
        if not any(tracked) or (differentiable is not None and not any(differentiable)):
            with torch.no_grad():
                return self._result(run())
        outputs = _Recomputed.apply(run, self._job.function, differentiable, *tensors)  # type: ignore[no-untyped-call]
        return self._result(outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles run eagerly: machine code cannot be pickled."""
        return functools.partial, (self.eager_forward,)


def _transformed() -> bool:
    """Whether torch is doing something to each operator that compiled code would escape."""
    return bool(
        torch._C._is_any_autocast_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


class _Recomputed(torch.autograd.Function):
    """Gives inference-only code the right gradients, by running eager when they are asked for."""

    @staticmethod
    def forward(
        context: Any,
        run: Callable[[], Sequence[Tensor]],
        eager: Run,
        differentiable: list[bool] | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        outputs = tuple(run())
        context.eager = eager
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        if differentiable is not None and not all(differentiable):
            context.mark_non_differentiable(
                *(out for out, flag in zip(outputs, differentiable, strict=True) if not flag)
            )
        return outputs

    @staticmethod
    def backward(context: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that each gradient is a partial one even where one argument was computed from another.
            tensors = [tensor.view_as(tensor) for tensor in context.saved_tensors]
            wanted = [tensor.requires_grad for tensor in tensors]
            pairs = zip(context.eager(*tensors), directions, strict=True)
        live = [(output, direction) for output, direction in pairs if direction is not None and output.requires_grad]
        if not live:
            return (None,) * (3 + len(tensors))
        outputs, vectors = zip(*live, strict=True)
        leaves = [tensor for tensor, flag in zip(tensors, wanted, strict=True) if flag]
        gradients = iter(torch.autograd.grad(outputs, leaves, vectors, create_graph=higher_order, allow_unused=True))
        return None, None, None, *(next(gradients) if flag else None for flag in wanted)
