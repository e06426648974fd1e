"""TorchScript's interpreter, and Static Runtime, which runs the same graph and keeps its buffers between calls."""

import contextlib
import copy
import io
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.jit._trace import TracerWarning

from treadle_jit import tree
from treadle_jit.backends import capture
from treadle_jit.backends.interface import Backend, Compiled, Run
from treadle_jit.errors import CompileError, Declined
from treadle_jit.function import tensors_in
from treadle_jit.job import Job
from treadle_jit.modes import get_compile_mode
from treadle_jit.torchscript import compiler
from treadle_jit.torchscript.quiet import quiet

_C: Any = torch._C

_NOT_IN_STATIC_RUNTIME = ("aten::__is__", "aten::__isnot__", "aten::__contains__")
# Static Runtime misreads a negative dimension in `narrow`, which is how e3nn picks out every irrep.
_NARROW = """graph(%x, %dim : int, %start, %length : int):
    %y = aten::narrow(%x, %dim, %start, %length)
    return (%y)"""
_NARROW_FROM_THE_FRONT = """graph(%x, %dim : int, %start, %length : int):
    %rank : int = aten::dim(%x)
    %front : int = aten::remainder(%dim, %rank)
    %y = aten::narrow(%x, %front, %start, %length)
    return (%y)"""


class TorchScript(Backend):
    name = "torchscript"

    def compile(self, job: Job) -> Compiled:
        if "torchscript" not in job.shared:
            with quiet():
                job.shared["torchscript"] = _archive(job)
        payload, condition = job.shared["torchscript"]
        return Compiled(self.load(payload), condition, payload)

    def load(self, payload: bytes) -> Run:
        run: Run = _load(payload).forward
        return run


class StaticRuntime(TorchScript):
    name = "static_runtime"

    def compile(self, job: Job) -> Compiled:
        if job.gradients:
            raise Declined("it has no backward pass")
        if any(not tensor.is_cpu for tensor in job.inputs):
            raise Declined("it runs only on a CPU")
        return super().compile(job)

    def load(self, payload: bytes) -> Run:
        scripted = _load(payload)
        graph = scripted.graph
        for kind in _NOT_IN_STATIC_RUNTIME:  # It would find these for itself, and log each one to stderr.
            if graph.findNode(kind):
                raise Declined(f"it does not support {kind}")
        _C._jit_pass_custom_pattern_based_rewrite_graph(_NARROW, _NARROW_FROM_THE_FRONT, graph)
        module = _C._jit_to_static_module(scripted._c)
        # Its outputs are inference tensors, which callers could neither write to nor differentiate through.
        return lambda *tensors: [output.clone() for output in module(*tensors)]


def _load(payload: bytes) -> Any:
    with quiet():
        return torch.jit.load(io.BytesIO(payload))


def _archive(job: Job) -> tuple[bytes, str]:
    """`job.function` as a saved TorchScript function, and the sizes at which it holds."""
    if job.findings.differentiates:
        flat = capture.without_autograd(job)
        graph, condition = _from_aten(flat.result), flat.condition
    else:
        graph, condition = _from_module(job), "True"
    return _C._create_function_from_graph("forward", graph).save_to_buffer(), condition


def _from_module(job: Job) -> Any:
    module = tree.mirror(job.module)
    places = tree.slots(module)
    weights, inputs = job.inputs[: len(places)], job.inputs[len(places) :]
    with tree.holding(places, weights), torch.no_grad():
        with warnings.catch_warnings():
            warnings.simplefilter("error", TracerWarning)
            module = _script_what_can_be(module)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TracerWarning)
            traced = torch.jit.trace(_Flat(module, job), tuple(inputs), check_trace=False, strict=False)
        for warning in caught:
            # torch's own modules branch on sizes only to check them, and constants are safe to record.
            ours = Path(warning.filename).is_relative_to(Path(torch.__file__).parent)
            if warning.category is TracerWarning and not ours and "as constants" not in str(warning.message):
                where = f"{Path(warning.filename).name}:{warning.lineno}"
                raise Declined(f"it cannot be scripted, and a trace would freeze the Python decision at {where}")

        # Freezing inlines everything but the attributes named here, and lowering turns those into arguments.
        kept = [f"inner.{slot.path}" for slot in places if _has_attribute(traced._c, f"inner.{slot.path}")]
        frozen = _C._freeze_module(traced._c, kept)
        graph, lifted = _C._jit_pass_lower_graph(frozen._get_method("forward").graph, frozen)

    old = list(graph.inputs())
    new = [graph.addInput() for _ in job.inputs]
    positions = {id(weight): index for index, weight in enumerate(weights)}
    if any(id(tensor) not in positions for tensor in lifted):
        raise Declined("TorchScript made its own copy of a weight")
    targets = new[len(places) :] + [new[positions[id(tensor)]] for tensor in lifted]
    for value, target in zip(old, targets, strict=True):
        value.replaceAllUsesWith(target)
    for _ in old:
        graph.eraseInput(0)
    return graph


def _script_what_can_be(module: nn.Module) -> nn.Module:
    """A script keeps its branches and loops. Failing one for the whole, the marked parts get theirs."""
    for path, child in module.named_modules():
        if get_compile_mode(child) == "unsupported":
            raise Declined(f"{tree.label(path, child)} is marked unsupported")
    if get_compile_mode(module) != "trace":
        with contextlib.suppress(CompileError, TypeError, ValueError, TracerWarning):
            # A module with overloads of `forward`, such as LSTM, has none to call once it is scripted.
            if hasattr(scripted := compiler.script(module), "forward"):
                return scripted
    _compile_marked_children(module)
    return module


def _compile_marked_children(module: nn.Module) -> None:
    for name, child in tree.children(module):
        try:
            module._modules[name] = compiler.compile(child)
        except (CompileError, TypeError, ValueError, TracerWarning):
            _compile_marked_children(child)


def _has_attribute(module: Any, path: str) -> bool:
    name, _, rest = path.partition(".")
    return bool(module.hasattr(name)) and (not rest or _has_attribute(module.getattr(name), rest))


class _Flat(nn.Module):
    def __init__(self, inner: nn.Module, job: Job) -> None:
        super().__init__()
        self.inner, self.fill, self.training = inner, job.layout.fill, False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self.fill(tensors)
        return tensors_in(self.inner(*args, **kwargs))


def _from_aten(module: fx.GraphModule) -> Any:
    """TorchScript resolves overloads for itself, and knows sizes by another name."""
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if node.target is torch.ops.aten.sym_size.int:
            node.target = torch.ops.aten.size
        elif isinstance(node.target, torch._ops.OpOverload):
            node.target = node.target.overloadpacket
    scripted = torch.jit.script(fx.GraphModule(module, graph).eval())
    frozen = _C._freeze_module(scripted._c)
    return _C._jit_pass_lower_graph(frozen._get_method("forward").graph, frozen)[0]
