"""Routing and grouped experts. No count comes back to the host, and no sum is atomic."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.cuda.matmul import Groups, multiply_groups
from treadle.backends.cuda.tiles import Tiles
from treadle.backends.operands import Choices, Matrix, Routing

_BLOCK = 1024


def route(logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Choices[Tensor]:
    shape, members = (len(logits), routing.chosen), logits.shape[1] // routing.groups
    choices = Choices(logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32))
    _route[(len(logits),)](
        logits,
        choice_bias,
        choices.weights,
        choices.experts,
        float(routing.scale),
        GROUPS=routing.groups,
        KEPT_GROUPS=routing.kept_groups,
        MEMBERS=members,
        CHOSEN=routing.chosen,
        SIGMOID=routing.sigmoid,
        NORMALIZE=routing.normalize,
        BLOCK_GROUPS=triton.next_power_of_2(routing.groups),
        BLOCK_MEMBERS=triton.next_power_of_2(members),
        BLOCK_CHOSEN=triton.next_power_of_2(routing.chosen),
        num_warps=1,
    )
    return choices


def mix(
    x: Tensor,
    choices: Choices[Tensor],
    up: Matrix,
    activate: Callable[[Tensor], Tensor],
    down: Matrix,
    residual: Tensor | None,
    tiles: Tiles,
) -> Tensor:
    out = x.new_empty(len(x), down.layout.width)
    if not len(x):
        return out
    experts, count = choices.experts.contiguous(), up.layout.count
    groups = Groups(experts)
    if len(x) > 1 and 2 * experts.numel() > count:  # Otherwise few tokens share an expert.
        groups = Groups(experts, experts.new_empty(experts.numel()), experts.new_empty(count + 1))
        _sort[(count,)](experts, groups.order, groups.bounds, experts.numel(), BLOCK=_BLOCK)
    answers = multiply_groups(activate(multiply_groups(x, up, groups, tiles)), down, groups, tiles)
    _weigh[(len(x), triton.cdiv(out.shape[1], _BLOCK))](
        answers, choices.weights.contiguous(), residual, out, WIDTH=out.shape[1], CHOSEN=experts.shape[1], BLOCK=_BLOCK
    )
    return out


@triton.jit
def _route(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_CHOSEN: tl.constexpr,
) -> None:
    """A program takes one token's scores, as `[groups, members]`. Ties go to the lower id."""
    COUNT: tl.constexpr = GROUPS * MEMBERS
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, BLOCK_GROUPS), tl.arange(0, BLOCK_MEMBERS)[None, :]
    exists = (groups[:, None] < GROUPS) & (members < MEMBERS)
    ids = tl.where(exists, groups[:, None] * MEMBERS + members, COUNT)
    scores = tl.load(logits + token * COUNT + ids, exists, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores
    if choice_bias is not None:
        merits += tl.load(choice_bias + ids, exists, 0.0)
    # A NaN equals nothing, so it would choose no expert. It stays in the weights.
    merits = tl.where(exists, tl.where(merits == merits, merits, 0.0), float("-inf"))

    if KEPT_GROUPS < GROUPS:
        sums = tl.max(merits, 1)
        if MEMBERS > 1:
            leaders = tl.min(tl.where(merits == sums[:, None], ids, COUNT), 1)
            sums += tl.max(tl.where(ids == leaders[:, None], float("-inf"), merits), 1)
        wins_tie = (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
        ranks = tl.sum(((sums[None, :] > sums[:, None]) | wins_tie).to(tl.int32), 1)
        merits = tl.where(ranks[:, None] < KEPT_GROUPS, merits, float("-inf"))

    places = tl.arange(0, BLOCK_CHOSEN)
    chosen, shares = tl.full([BLOCK_CHOSEN], 0, tl.int32), tl.full([BLOCK_CHOSEN], 0.0, tl.float32)
    for place in range(CHOSEN):
        best = tl.min(tl.where(merits == tl.max(merits), ids, COUNT))
        chosen = tl.where(places == place, best, chosen)
        shares = tl.where(places == place, tl.sum(tl.where(ids == best, scores, 0.0)), shares)
        merits = tl.where(ids == best, float("-inf"), merits)
    if NORMALIZE:
        shares /= tl.sum(shares, 0) + 1e-20
    tl.store(weights + token * CHOSEN + places, shares * scale, places < CHOSEN)
    tl.store(experts + token * CHOSEN + places, chosen, places < CHOSEN)


@triton.jit(do_not_specialize=["count"])
def _sort(experts: tl.tensor, order: tl.tensor, bounds: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A counting sort of `count` choices. Each program counts those before its expert's, and then lists its own."""
    expert, place = tl.program_id(0), 0
    for first in range(0, count, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        place += tl.sum((tl.load(experts + rows, rows < count, expert) < expert).to(tl.int32), 0)
    if expert == 0:
        tl.store(bounds, place)
    for first in range(0, count, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        is_own = tl.load(experts + rows, rows < count, -1) == expert
        tl.store(order + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, rows, is_own)
        place += tl.sum(is_own.to(tl.int32), 0)
    tl.store(bounds + expert + 1, place)


@triton.jit
def _weigh(
    answers: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.full([BLOCK], 0.0, tl.float32)
    for place in tl.static_range(CHOSEN):
        row = token * CHOSEN + place
        total += tl.load(weights + row) * tl.load(answers + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, inside)
