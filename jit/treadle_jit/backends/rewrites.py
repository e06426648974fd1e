"""Simplifies a traced backward pass, where autograd's way of saying a thing hides it from compilers.

An equivariant network slices each irrep out of a wide tensor, multiplies, joins the results for every edge, and sums
those into atoms. Its time goes to writing the wide tensors, most of which need not exist.
"""

from typing import Any

import torch
from torch import fx

aten: Any = torch.ops.aten

_VIEWS = (aten.view.default, aten._unsafe_view.default)
_UNIT_AXES = (aten.unsqueeze.default, aten.squeeze.dim)


def simplify(graph: fx.Graph) -> None:
    """Each node of `graph` has its fake value, as make_fx leaves it."""
    for rewrite in (_skip_idle_view, _outer_product, _join_slice_gradients, _scatter_each_part):
        for node in reversed(graph.nodes) if rewrite is _join_slice_gradients else list(graph.nodes):
            if node.op != "call_function":
                continue
            with graph.inserting_before(node):
                replacement = rewrite(node)
            if replacement is not None:
                replacement.meta.setdefault("val", node.meta["val"])
                node.replace_all_uses_with(replacement)
                graph.erase_node(node)
        graph.eliminate_dead_code()


def _skip_idle_view(node: Any) -> Any:
    """Einsums leave several views for each product, and compile time goes by the number of nodes."""
    if node.target in _VIEWS:
        source = node.args[0]
        while _keeps_order(source):
            source = source.args[0]
        node.update_arg(0, source)
    keeps_values = (
        node.target in (*_VIEWS, aten.expand.default, aten.slice.Tensor)
        or _keeps_order(node)
        or (node.target is aten.slice_backward.default and node.args[0].target is node.target)
    )
    return node.args[0] if keeps_values and _same_shape(node, node.args[0]) else None


def _outer_product(node: Any) -> Any:
    """A matrix product over an axis of 1 is a multiplication, which fuses with its neighbours."""
    if node.target not in (aten.mm.default, aten.bmm.default) or not _is_one(_shape(node.args[0])[-1]):
        return None
    product = node.graph.call_function(aten.mul.Tensor, node.args)
    return node.graph.call_function(aten.clone.default, (product,), {"memory_format": torch.contiguous_format})


def _join_slice_gradients(node: Any) -> Any:
    """Autograd pads each slice's gradient with zeros and adds them all. Where they tile the axis, that is `cat`."""
    if not (_is_sum(node) and node.users):
        return None
    terms = _terms(node)
    if any(term.target is not aten.slice_backward.default or not _same_shape(term, node) for term in terms):
        return None
    shape = _shape(node)
    axis, edge = terms[0].args[2] % len(shape), 0
    if not all(isinstance(number, int) for term in terms for number in (shape[axis], *term.args[2:])):
        return None
    terms.sort(key=lambda term: term.args[3])
    for _, _, its_axis, start, end, step in (term.args for term in terms):
        if (its_axis % len(shape), start, step) != (axis, edge, 1) or end <= start:
            return None
        edge = end
    parts = [term.args[0] for term in terms]
    return node.graph.call_function(aten.cat.default, (parts, axis)) if edge >= shape[axis] else None


def _scatter_each_part(node: Any) -> Any:
    """Sums of rows into zeros, by one index for a whole row, are made before `cat` and not after it."""
    if node.target not in (aten.scatter_add_.default, aten.scatter_add.default) or len(_shape(node)) != 2:
        return None
    zeros, axis, index, rows = node.args
    joined = rows.target is aten.cat.default and rows.args[1:] in ((1,), (-1,)) and _same_shape(index, rows)
    by_row = index.target is aten.expand.default and _is_one(_shape(index.args[0])[-1])
    fresh = zeros.target in (aten.zeros.default, aten.new_zeros.default) and len(zeros.users) == 1
    if not (axis == 0 and joined and by_row and fresh and _equal(_shape(zeros)[1], _shape(rows)[1])):
        return None
    if not all(len(_shape(part)) == 2 and isinstance(_shape(part)[1], int) for part in rows.args[0]):
        return None
    call, sums = node.graph.call_function, []
    for part in rows.args[0]:
        start, places = (call(aten.slice.Tensor, (whole, 1, 0, _shape(part)[1])) for whole in (zeros, index))
        sums.append(call(aten.scatter_add.default, (start, 0, places, part)))
    return call(aten.cat.default, (sums, 1))


def _terms(node: Any) -> list[Any]:
    return [term for side in node.args for term in (_terms(side) if _is_sum(side) and len(side.users) == 1 else [side])]


def _is_sum(node: Any) -> bool:
    return node.target is aten.add.Tensor and not node.kwargs and all(isinstance(side, fx.Node) for side in node.args)


def _keeps_order(node: Any) -> bool:
    """Whether it is a view with the same elements in the same order."""
    if node.target is not aten.permute.default:
        return node.target in (*_VIEWS, *_UNIT_AXES)
    shape = _shape(node.args[0])
    moved = [axis % len(shape) for axis in node.args[1] if not _is_one(shape[axis])]
    return moved == sorted(moved)


def _shape(node: Any) -> Any:
    return node.meta["val"].shape


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def _same_shape(one: Any, other: Any) -> bool:
    return len(_shape(one)) == len(_shape(other)) and all(map(_equal, _shape(one), _shape(other)))


def _equal(one: Any, other: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(one == other)
