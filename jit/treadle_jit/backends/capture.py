"""Symbolic tracing, and the assumptions about sizes that it makes along the way."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from treadle_jit import conditions, examples, signature
from treadle_jit.backends import rewrites, symbolic
from treadle_jit.errors import Declined
from treadle_jit.job import Job


@dataclass(frozen=True)
class Capture:
    """What a tracer made of `job.function`, and the sizes at which it holds."""

    result: Any
    condition: str
    varies: bool


def widest(
    job: Job, trace: Callable[[list[Tensor], list[dict[int, str]]], tuple[Any, str]], try_varying: bool = True
) -> Capture:
    """Traces with varying sizes. If that fails, or leaves out the user's example, traces the example as it is."""
    given = [job.sizes(case) for case in job.given]
    if try_varying and any(job.dynamic):
        try:
            result, condition = trace(job.inputs, job.dynamic)
            require_examples(job, condition)
            return Capture(result, condition, varies=True)
        except Exception:
            if any(sizes != given[0] for sizes in given):
                raise
    call = [tensor if job.gradients else tensor.detach() for tensor in examples.fresh(job.cases[0].inputs)]
    inputs = job.inputs[: len(job.function.slots)] + call
    return Capture(trace(inputs, [{} for _ in inputs])[0], conditions.exactly(given[:1]), varies=False)


def require_examples(job: Job, condition: str) -> None:
    for sizes in map(job.sizes, job.given):
        if not conditions.holds(condition, sizes):
            raise Declined(f"its code {conditions.explain(condition, sizes, signature.axes(job.arguments, job.types))}")


def without_autograd(job: Job) -> Capture:
    """For a module that calls autograd: a graph in which the backward pass is ordinary operators."""
    if "without_autograd" not in job.shared:
        job.shared["without_autograd"] = widest(job, lambda inputs, dynamic: _make_fx(job, inputs, dynamic))
    capture: Capture = job.shared["without_autograd"]
    return capture


def _make_fx(job: Job, inputs: list[Tensor], dynamic: list[dict[int, str]]) -> tuple[fx.GraphModule, str]:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    # make_fx's own fake tensors would make every size vary, and tie the batch to any width that happens to equal it.
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    fakes = []
    for tensor, dims, real in zip(inputs, dynamic, [*job.weights(), *job.cases[0].inputs], strict=True):
        kinds = [DimDynamic.DYNAMIC if dim in dims else DimDynamic.STATIC for dim in range(tensor.dim())]
        source = tensor.detach().requires_grad_(real.requires_grad)
        fakes.append(mode.from_tensor(source, symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds)))
    explicit, module = _ExplicitDetaches(), symbolic.function(job)

    def function(*tensors: Tensor) -> tuple[Tensor, ...]:
        with explicit, torch.enable_grad():
            return module(*tensors)

    graph = make_fx(function, tracing_mode="symbolic")(*fakes)
    # Autograd's own detaching of what it saves is traced too, and would cut the forces off from the weights.
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        if node not in explicit.nodes:
            node.replace_all_uses_with(node.all_input_nodes[0])
    graph.graph.eliminate_dead_code()
    rewrites.simplify(graph.graph)
    # Plain positional arguments, in place of the flattening that make_fx generates for `*tensors`.
    graph.graph.set_codegen(fx.graph.CodeGen())
    output = graph.graph.output_node()
    output.args = (tuple(output.args[0]),)  # type: ignore[arg-type]
    graph.recompile()
    return graph, assumptions(job, fakes, dynamic)


class _ExplicitDetaches(TorchFunctionMode):
    """Collects the nodes for the module's own calls of `detach`, while make_fx traces."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: set[fx.Node] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        result = func(*args, **(kwargs or {}))
        if func in (Tensor.detach, torch.detach) and (mode := get_proxy_mode()):
            self.nodes.add(next(iter(reversed(mode.tracer.graph.nodes))))
        return result


def assumptions(job: Job, fakes: Sequence[Any], dynamic: Sequence[dict[int, str]]) -> str:
    """What has been assumed so far about these fake tensors' varying sizes, as a condition on their names."""
    from torch.utils._sympy.printers import PythonPrinter

    sizes = [(name, fake.shape[dim]) for fake, dims in zip(fakes, dynamic, strict=True) for dim, name in dims.items()]
    terms = [f"{name} == {size}" for name, size in sizes if isinstance(size, int)]
    nodes = [(name, size.node) for name, size in sizes if not isinstance(size, int)]
    if not nodes:
        return conditions.both(*terms)
    environment = nodes[0][1].shape_env
    names = {str(node.expr): name for name, node in nodes if node.expr.is_Symbol}

    def printed(expression: Any) -> str:
        return re.sub(r"\bs\d+\b", lambda symbol: names[symbol[0]], PythonPrinter().doprint(expression))

    for name, node in nodes:
        if (value := printed(node.expr)) != name:
            terms.append(f"{name} == {value}")
        if node.expr.is_Symbol:
            bounds = environment.var_to_range[node.expr]
            terms += [_excused(job, f"{name} >= {bounds.lower}")] if bounds.lower > 2 else []
            terms += [f"{name} <= {bounds.upper}"] if bounds.upper < 2**62 else []
    for guard in dict.fromkeys(environment.replace(guard.expr) for guard in environment.guards):
        if guard.free_symbols and not _evident(environment, guard):
            terms.append(_excused(job, printed(guard), guard.is_Equality))
    return conditions.both(*terms)


def _excused(job: Job, term: str, equality: bool = False) -> str:
    """The term, or else the small sizes of a case that breaks it. `optimize` tries that case before allowing them.

    A tracer takes every size to be at least 2, and so a batch of one molecule breaks `len(ptr) - 1 != 1`. An equality
    may be what keeps the code inside its buffers, so it is excused only if it is about one size, and holds at 2.
    """
    names = conditions.names_in(term)
    broken = [sizes for sizes in map(job.sizes, job.cases) if not conditions.holds(term, sizes)]
    if equality:
        harmless = len(names) == 1 and conditions.holds(term, {names[0]: 2})
        broken = [{names[0]: sizes[names[0]]} for sizes in broken if harmless]
    excuses = list(filter(None, map(conditions.small, broken)))
    fewest = [excuse for excuse in excuses if not any(other.items() < excuse.items() for other in excuses)]
    return f"{conditions.exactly(fewest)} or {term}" if fewest else term


def _evident(environment: Any, guard: Any) -> bool:
    """Whether the bounds on the sizes already imply the guard."""
    return bool(environment.bound_sympy(guard).lower)
