"""GPTQ (Frantar, Ashkboos, Hoefler and Alistarh): rounds a column at a time, and lets later columns make up for it.

With `H` as the inputs' second moments, a row's errors `e` cost `e H e'`. Write `H = M D M'`, with `M` unit upper
triangular and `D` diagonal. The cost is then the sum of `D[k] * (e[k] + e[:k] M[:k, k])^2`, and rounding column `k`
to its weight plus `e[:k] M[:k, k]` makes its own term least.
"""

import torch
from torch import Tensor

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu.library import Kernels
from treadle.weights.formats import int4, int8
from treadle_common.errors import TreadleError

_DAMPING = 0.02
"""Of the mean variance, added to every input's, so that no direction looks free for lack of samples."""
_SCALE_OF_PEAK = 104
"""The scale that would suit a row's largest weight. It leaves the search room above."""
_BLOCK = 192


def fit(kernels: Kernels, weights: Tensor, inputs: Tensor) -> int4.Int4Weight:
    """Quantises `[rows, width]` so that its products with `[tokens, width]` change little."""
    moments = _rotate(_rotate(_second_moments(inputs)).T)
    order = _order(moments.diagonal())
    feedback, importance = _factor(moments, order)
    columns = _rotate(weights).T[order].contiguous()
    units = columns.abs().amax(0).clamp(min=1e-30) / (int4.LEVEL_BIAS * _SCALE_OF_PEAK)

    errors, levels = torch.empty_like(columns), torch.empty_like(columns, dtype=torch.int8)
    scales = levels.new_empty(len(order) // int4.HALF, len(weights))
    for index, start in enumerate(range(0, len(order), int4.HALF)):
        half = slice(start, start + int4.HALF)
        carried = feedback[half, :start] @ errors[:start]
        given = columns[half], carried, feedback[half, half].contiguous(), importance[half], units
        kernels.run(ops.fit_int4(*given, levels[half], scales[index], errors[half]))

    places = order.argsort()
    # Columns 0 and 2 of a group lie in its first half and in its second.
    scales = scales[places.view(-1, int8.GROUP)[:, [0, 2]] // int4.HALF].permute(2, 0, 1).contiguous()
    values = int4.pack_levels(torch.unflatten(levels[places].T.contiguous(), 1, (-1, int8.GROUP)))
    return int4.Int4Weight(int8.SIGNS, values, scales, units)


def _second_moments(inputs: Tensor) -> Tensor:
    """`inputs.T @ inputs`, for little more than half of the arithmetic."""
    width = inputs.shape[1]
    moments = inputs.new_zeros(width, width)
    for start in range(0, width, _BLOCK):
        moments[start : start + _BLOCK, start:] = inputs[:, start : start + _BLOCK].T @ inputs[:, start:]
    if not moments.diagonal().isfinite().all():
        raise TreadleError("the model's activations are not finite: its weights are damaged")
    return moments.triu_().add_(moments.triu(1).T)


def _rotate(rows: Tensor) -> Tensor:
    return int8.rotate(rows, int8.SIGNS).flatten(1)


def _order(variances: Tensor) -> Tensor:
    """The columns, a half at a time. The loudest go first, while the most remain to make up for them."""
    halves = int4.halves(torch.arange(len(variances), device="cpu").view(-1, int8.GROUP)).flatten(0, 1)
    halves = halves.gather(1, variances[halves].argsort(dim=1, descending=True, stable=True))
    return halves[variances[halves].sum(1).argsort(descending=True, stable=True)].flatten()


def _factor(moments: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """`M'` and `D`. Cholesky's factor is lower triangular, so it is taken in reverse order."""
    backwards = order.flip(0)
    moments = moments[backwards][:, backwards].div_(moments.diagonal().mean().clamp(min=1e-30))
    moments.diagonal().add_(_DAMPING)
    factor: Tensor = torch.linalg.cholesky(moments).flip(0, 1)
    roots = factor.diagonal().clone()
    return factor.div_(roots).T.contiguous(), roots.square()
