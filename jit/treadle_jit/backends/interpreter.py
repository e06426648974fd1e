"""Runs TorchScript from Python, a node at a time. Its own interpreter would fix every size that it reads.

e3nn before 0.5 makes each linear layer and tensor product a TorchScript module, and mace-torch requires such a release.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_C: Any = torch._C

# Nodes that read or arrange sizes, as Python, in which sizes stay symbolic.
_ALWAYS: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::unchecked_cast": lambda value: value,
    "prim::dtype": operator.attrgetter("dtype"),
    "prim::device": operator.attrgetter("device"),
    "aten::size": lambda tensor, dim=None: list(tensor.shape) if dim is None else tensor.shape[dim],
    "aten::dim": Tensor.dim,
    "aten::numel": Tensor.numel,
    "aten::len": lambda value: value.shape[0] if isinstance(value, Tensor) else len(value),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__getitem__": operator.getitem,
    "aten::append": lambda items, item: items.append(item) or items,
}
_WITHOUT_TENSORS: dict[str, Callable[..., Any]] = {
    f"aten::{name}": getattr(operator, name)
    for name in ("add", "sub", "mul", "floordiv", "neg", "eq", "ne", "lt", "le", "gt", "ge")
} | {"aten::slice": lambda items, start, end, step: items[start:end:step]}
_UNPACKING = ("prim::TupleUnpack", "prim::ListUnpack")
_STRUCTURE = ("prim::Constant", "prim::GetAttr", "prim::If", "prim::RaiseException", *_UNPACKING)


def interpret(script: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a TorchScript function or module. One with a loop, or another node that is not known here, runs itself."""
    graph = script.inlined_graph
    if not all(map(_is_known, _nodes(graph))):
        return script(*args, **kwargs)
    method: Any = script
    if isinstance(script, nn.Module):
        method, args = script.forward, (script._c, *args)
    rest = [kwargs.get(argument.name, argument.default_value) for argument in method.schema.arguments[len(args) :]]
    return _run(graph, dict(zip((value.unique() for value in graph.inputs()), [*args, *rest], strict=True)))[0]


def interpret_children(root: nn.Module) -> None:
    """Makes a tree call its TorchScript modules through `interpret`."""
    for name, child in root._modules.items():
        if isinstance(child, torch.jit.ScriptModule) and hasattr(child, "forward"):
            root._modules[name] = _Interpreted(child)
        elif child is not None and not isinstance(child, torch.jit.ScriptModule):
            interpret_children(child)


class _Interpreted(nn.Module):
    def __init__(self, script: nn.Module) -> None:
        super().__init__()
        vars(self)["_script"] = script

    def __getattr__(self, name: str) -> Any:
        return getattr(self._script, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return interpret(self._script, *args, **kwargs)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _is_known(node: Any) -> bool:
    return node.kind() in (*_ALWAYS, *_STRUCTURE) or node.kind().startswith("aten::")


def _run(block: Any, values: dict[int, Any]) -> list[Any]:
    for node in block.nodes():
        results = _evaluate(node, [values[value.unique()] for value in node.inputs()], values)
        values.update(zip((value.unique() for value in node.outputs()), results, strict=True))
    return [values[value.unique()] for value in block.outputs()]


def _evaluate(node: Any, inputs: list[Any], values: dict[int, Any]) -> Sequence[Any]:
    kind = node.kind()
    if kind == "prim::Constant":
        return [node.output().toIValue()]
    if kind == "prim::GetAttr":
        return [inputs[0].getattr(node.s("name"))]
    if kind == "prim::If":
        return _run(list(node.blocks())[0 if inputs[0] else 1], values)
    if kind == "prim::RaiseException":
        raise RuntimeError(inputs[0])
    if kind in _UNPACKING:
        return list(inputs[0])
    if kind in _ALWAYS:
        return [_ALWAYS[kind](*inputs)]
    if kind in _WITHOUT_TENSORS and not any(isinstance(value, Tensor) for value in inputs):
        return [_WITHOUT_TENSORS[kind](*inputs)]
    schema = _C.parse_schema(node.schema())
    call = getattr(getattr(torch.ops.aten, kind.removeprefix("aten::")), schema.overload_name or "default")
    keywords = {each.name: value for each, value in zip(schema.arguments, inputs, strict=False) if each.kwarg_only}
    result = call(*inputs[: len(inputs) - len(keywords)], **keywords)
    return [result] if node.outputsSize() == 1 else result or []
