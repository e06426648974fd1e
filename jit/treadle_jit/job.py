"""One module to compile, the calls to try it on, and eager's answers to them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle_common.errors import UserError
from treadle_jit import agreement, conditions, examples, signature, tree
from treadle_jit.arguments import Arguments, Call, Parameters
from treadle_jit.errors import Disagreement, summary
from treadle_jit.examples import Layout
from treadle_jit.function import Function, tensors_in
from treadle_jit.probe import probe

Answer = dict[str, Tensor]  # By the name that messages give each output and gradient.

_GRADIENT = "the gradient of "
_MOST_SMALL_CASES = 24
_MOST_SHAPES_SHOWN = 4


@dataclass(frozen=True)
class Checks:
    gradients: bool = False
    tolerance: float | None = None
    dynamic: bool = True
    libraries: tuple[Path, ...] = ()


@dataclass(frozen=True, eq=False)
class Case:
    inputs: list[Tensor]
    expected: Answer
    given: bool  # By the user, and so it must work, and is timed. The others are variations on the first.


class Job:
    """What a back end is asked to compile. These attributes are public:

    Attributes:
        function: the module as a pure function from tensors to a tuple of tensors.
        inputs: example arguments for it: the weights, then the call's tensors.
        dynamic: for each of them, the dimensions that vary, as `{dimension: name}`.
        gradients: whether autograd must work through the compiled function.
    """

    def __init__(
        self, module: nn.Module, given: Sequence[Call], checks: Checks, others: Sequence[Call] | None = None
    ) -> None:
        """Variations on the first call are made up, unless `others` supplies them."""
        self.module, self.checks, self.gradients = tree.mirror(module), checks, checks.gradients
        self.layout, first = Layout.of(given[0])
        self.arguments = Arguments(self.layout, Parameters.of(self.module))
        self.function = Function(module, self.layout)
        self.findings = probe(module, self.layout, first)
        self.obstacle = self.findings.obstacle
        self.shared: dict[str, Any] = {}  # Work that one back end does and the next can use.

        self.output, expected = self.answer(self.copy(), first)
        self.cases = [Case(examples.fresh(first), expected, given=True)]
        for index, call in enumerate(given[1:]):
            try:
                inputs = self._like_the_first(call)
            except ValueError as error:
                if others is None:
                    raise UserError(
                        "check_args may differ from example_args only in the sizes and values of tensors; "
                        f"in check_args[{index}], {error}"
                    ) from None
            else:
                self._add(inputs, given=True)
        for inputs in self._variations(others):
            with contextlib.suppress(Exception):  # Eager refuses it, so it is no input of this module.
                self._add(inputs, given=False)

        self.types = signature.infer([case.inputs for case in self.cases])
        if checks.dynamic:
            self._add_small_cases()
        self.tolerance = checks.tolerance
        if self.tolerance is None:
            self.tolerance = agreement.default_tolerance([*self.weights(), *first, *expected.values()])
        self._scales = _scales(self.cases)
        if not self.obstacle:
            try:
                self.verify(self.copy(), self.cases[:1])
            except Disagreement as error:
                self.obstacle = f"two eager calls do not agree: {summary(error)}"

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        # Each is a tensor of its own, or a tracer would take tied weights to be tied for ever.
        tensors = examples.fresh([*self.weights(), *self.traced_case.inputs])
        return tensors if self.gradients else [tensor.detach() for tensor in tensors]

    @property
    def dynamic(self) -> list[dict[int, str]]:
        shapes = [()] * len(self.function.slots) + [kind.shape for kind in self.types]
        return [{dim: size for dim, size in enumerate(shape) if isinstance(size, str)} for shape in shapes]

    @property
    def traced_case(self) -> Case:
        """The first with no varying size of 1, which compilers would take to be fixed."""
        return next((case for case in self.cases if not conditions.small(self.sizes(case))), self.cases[0])

    @property
    def given(self) -> list[Case]:
        return [case for case in self.cases if case.given]

    def release(self) -> None:
        """Frees what only compilers need, which includes a copy of the weights."""
        self.shared.clear()
        vars(self).pop("inputs", None)

    def sizes(self, case: Case) -> conditions.Sizes:
        return signature.sizes_of(self.types, case.inputs)

    def weights(self) -> list[Tensor]:
        return [slot.holder[slot.key] for slot in tree.slots(self.module)]

    def copy(self) -> nn.Module:
        """A copy of the module that is safe to run."""
        return tree.scratch(self.module) if self.obstacle else tree.mirror(self.module)

    def step(self, module: nn.Module, inputs: list[Tensor]) -> Callable[[], tuple[Any, Answer]]:
        """What is checked and timed: a call, and the backward pass if gradients are wanted."""
        inputs = examples.fresh(inputs)
        args, kwargs = self.layout.fill(inputs)
        if not self.gradients:
            return lambda: (module(*args, **kwargs), {})
        named = [*module.named_parameters(), *((f"input {index}", tensor) for index, tensor in enumerate(inputs))]
        leaves = {_GRADIENT + name: tensor for name, tensor in named if tensor.requires_grad}
        directions: dict[int, Tensor] = {}

        def step() -> tuple[Any, Answer]:
            result = module(*args, **kwargs)
            outputs = {index: tensor for index, tensor in enumerate(tensors_in(result)) if tensor.requires_grad}
            if not (outputs and leaves):
                return result, {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
            for index in outputs.keys() - directions.keys():
                # A random direction, because a plain sum has no gradient through a softmax or a normalisation.
                noise = torch.randn(outputs[index].shape, generator=torch.Generator().manual_seed(index), device="cpu")
                directions[index] = noise.to(outputs[index])
            vectors = [directions[index] for index in outputs]
            gradients = torch.autograd.grad([*outputs.values()], [*leaves.values()], vectors, materialize_grads=True)
            return result, dict(zip(leaves, gradients, strict=True))

        return step

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return torch.set_grad_enabled(self.gradients or self.findings.differentiates)

    def answer(self, module: nn.Module, inputs: list[Tensor]) -> tuple[Layout, Answer]:
        """Every answer starts from the same random state."""
        with tree.preserved(module), self.running():
            result, gradients = self.step(module, inputs)()
        return Layout.of(result)[0], _outputs(result, "the output") | gradients

    def verify(self, module: nn.Module, cases: Sequence[Case], rounds: int = 1) -> float:
        """The largest error of `module` on the cases. Raises Disagreement.

        Nothing is compared until all calls are made, which exposes code that reuses an output's memory.
        """
        answers = [(case, self.answer(module, case.inputs)[1]) for _ in range(rounds) for case in cases]
        assert self.tolerance is not None
        worst = 0.0
        for index, (case, answer) in enumerate(answers):
            try:
                for field, expected in case.expected.items():
                    error = agreement.compare(field, answer.get(field), expected, self.tolerance, self._scales[field])
                    worst = max(worst, error)
            except Disagreement as error:
                raise Disagreement(f"{error}, in call {index + 1}, on {self._describe(case)}") from None
        return worst

    def _describe(self, case: Case) -> str:
        if len(case.inputs) <= _MOST_SHAPES_SHOWN:
            return examples.shapes(case.inputs)
        where = conditions.describe(self.sizes(case), signature.axes(self.arguments, self.types))
        return f"a call where {where}" if where else "the example's sizes"

    def _like_the_first(self, call: Call) -> list[Tensor]:
        layout, inputs = Layout.of(call)
        if layout.key != self.layout.key:  # Which passes over objects that compilers cannot see into.
            inputs = self.arguments.take(*call)
        for name, tensor, first in zip(self.arguments.names, inputs, self.cases[0].inputs, strict=True):
            if not isinstance(tensor, Tensor) or _kind(tensor) != _kind(first):
                raise ValueError(f"{name} is not a tensor of the example's dtype, device and rank")
        return inputs

    def _variations(self, others: Sequence[Call] | None) -> list[list[Tensor]]:
        first = self.cases[0].inputs
        if others is not None:
            alike = []
            for call in others:
                with contextlib.suppress(ValueError):
                    alike.append(self._like_the_first(call))
            return alike
        batch = examples.batch_size(first)
        sizes = [batch, batch + 3, 1] if batch and self.checks.dynamic else [batch]
        return [examples.varied(first, size) for size in dict.fromkeys(sizes)]

    def _add_small_cases(self) -> None:
        """Cuts the given calls to a size of 1 along each varying axis, and to 0 where one of them has that size."""
        shown = [self.sizes(case) for case in self.given]
        cuts = [(name, size) for name in shown[0] for size in (0, 1) if size or any(not each[name] for each in shown)]
        tried = [conditions.small(self.sizes(case)) for case in self.cases]
        start = len(self.cases)
        sources = sorted(self.given, key=lambda case: sum(tensor.numel() for tensor in case.inputs))
        for source in sources:  # The list grows, so that cuts combine.
            sizes = self.sizes(source)
            for name, size in cuts:
                small = conditions.small(sizes | {name: size})
                if size < sizes[name] and small not in tried and len(self.cases) < start + _MOST_SMALL_CASES:
                    tried.append(small)
                    count = len(self.cases)
                    with contextlib.suppress(Exception):  # An index is now out of range, for example.
                        self._add(_cut(source.inputs, self.types, name, size), given=False)
                    sources += self.cases[count:]

    def _add(self, inputs: list[Tensor], given: bool) -> None:
        output, expected = self.answer(self.copy(), inputs)
        if output.key == self.output.key and expected.keys() == self.cases[0].expected.keys():
            self.cases.append(Case(examples.fresh(inputs), expected, given))
        elif given or examples.shapes(inputs) == examples.shapes(self.cases[0].inputs):
            self.obstacle = self.obstacle or "its result holds Python values that change with its input"


def _kind(tensor: Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.dim()


def _cut(tensors: Sequence[Tensor], types: Sequence[signature.TensorType], name: str, size: int) -> list[Tensor]:
    return [
        tensor[tuple(slice(size if each == name else None) for each in kind.shape)]
        for tensor, kind in zip(tensors, types, strict=True)
    ]


def _outputs(value: Any, name: str, depth: int = 2) -> Answer:
    """The tensors of a result by name, also those inside objects such as dataclasses."""
    layout, tensors = Layout.of(value)
    found = {name + path: tensor.detach() for path, tensor in zip(layout.names, tensors, strict=True)}
    for index, leaf in layout.constants.items():
        if depth and hasattr(leaf, "__dict__"):
            found |= _outputs(dict(vars(leaf)), f"{name}<{index}>", depth - 1)
    return found


def _scales(cases: Sequence[Case]) -> dict[str, float]:
    scales = {field: max(agreement.magnitude(case.expected[field]) for case in cases) for field in cases[0].expected}
    # Some gradients are rounding noise round a true zero, such as that of an attention key's bias.
    floor = max((scale for field, scale in scales.items() if field.startswith(_GRADIENT)), default=0.0) / 20
    return {field: max(scale, floor) if field.startswith(_GRADIENT) else scale for field, scale in scales.items()}
