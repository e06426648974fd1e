"""The engine's sampler as kernels that a graph can hold, with the same rules, noise and order of candidates.

Nothing is sorted. A cheap bound leaves few candidates for top-k or top-p, and each cut is found among them by
bisection. Floats are compared as integer keys, and weights are added as integer masses, so every sum is exact.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.cuda.transfers import pinned
from treadle.backends.step import NO_TOKEN, Draw

_COLDEST = 1e-30
_COLUMNS = tl.constexpr(1024)
_TILE = 4096  # What a program of `_scan_columns` takes.
_BLOCK = tl.constexpr(2048)
_FEW, _MANY = tl.constexpr(512), tl.constexpr(4096)  # How many candidates `_draw` takes at once.
_LEAST_BLOCKS = 256  # So that one compilation serves every vocabulary in use.

# A draw's settings. A coldness is one over the temperature, and is negative for the likeliest token.
_ROW, _COLDNESS, _FLOOR, _TOP_K, _TOP_P, _NOISE, _MIN_P, _SETTINGS = map(tl.constexpr, range(8))
_UNUSED = (-1, -1, 0, 0, 1, 0, 0)

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INFINITY = tl.constexpr(0x7F800000)  # As a key.
_FULL_MASS = tl.constexpr(2.0**40)  # The likeliest token's.


class Sampler:
    """Its settings and tokens lie at fixed addresses. `load` comes before each call, or each replay of one."""

    def __init__(self, most_draws: int, device: torch.device) -> None:
        self._settings = torch.empty(most_draws, len(_UNUSED), dtype=torch.float64, device=device)
        self.tokens = torch.zeros(most_draws, dtype=torch.int32, device=device)
        """One for each draw, or NO_TOKEN if its row's largest logit is not finite."""

    def load(self, draws: Sequence[tuple[int, Draw]], count: int) -> None:
        """Each draw comes with its row of the logits. They are padded to `count`."""
        rows = [*(_settings(*each) for each in draws), *[_UNUSED] * (count - len(draws))]
        values = torch.tensor(rows, dtype=torch.float64, device="cpu")
        self._settings[:count].copy_(pinned(values, self._settings.device), non_blocking=True)

    def __call__(self, logits: Tensor, count: int) -> None:
        logits, vocabulary = logits.contiguous(), logits.shape[1]
        blocks = triton.cdiv(vocabulary, _BLOCK.value)
        depth = max(triton.next_power_of_2(triton.cdiv(vocabulary, _COLUMNS.value)), _TILE // _COLUMNS.value)
        padded = max(triton.next_power_of_2(blocks), _LEAST_BLOCKS)
        maxima, ids = (logits.new_empty(count, _COLUMNS.value, dtype=torch.int32) for _ in range(2))
        ranges = logits.new_empty(count, 2, dtype=torch.float32)
        masses = logits.new_empty(count, blocks, dtype=torch.int64)
        counts = logits.new_empty(count, blocks, dtype=torch.int32)
        keys = logits.new_empty(count, blocks * _BLOCK.value, dtype=torch.int32)

        settings, lanes = self._settings, _TILE // depth
        _scan_columns[count, _COLUMNS.value // lanes](
            logits, vocabulary, settings, maxima, ids, DEPTH=depth, LANES=lanes
        )
        _bound[(count,)](vocabulary, settings, maxima, ids, ranges, self.tokens)
        _weigh_blocks[count, blocks](logits, vocabulary, settings, ranges, masses, counts)
        _gather_candidates[count, blocks](logits, vocabulary, settings, ranges, counts, keys, BLOCKS=padded)
        operands = logits, vocabulary, settings, ranges, masses, counts, keys, self.tokens
        _draw[(count,)](*operands, BLOCKS=padded, num_warps=16, maxnreg=128)


def _settings(row: int, draw: Draw) -> tuple[float, ...]:
    temperature, top_k, *rest = draw
    if temperature < _COLDEST:
        return row, *_UNUSED[1:]
    return row, 1 / temperature, max(-80 * temperature, -1e38), min(top_k, 2**31 - 1), *rest


@triton.jit
def _scan_columns(
    logits: tl.tensor,
    vocabulary: tl.tensor,
    settings: tl.tensor,
    maxima: tl.tensor,
    ids: tl.tensor,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Sees a row as `[DEPTH, _COLUMNS]`, and finds each column's largest key and its id. A NaN counts as infinite."""
    draw = tl.program_id(0)
    row = tl.load(settings + draw * _SETTINGS + _ROW).to(tl.int64)
    if row >= 0:
        columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
        own = tl.arange(0, DEPTH)[:, None] * _COLUMNS + columns[None, :]
        values = tl.load(logits + row * vocabulary + own, own < vocabulary, float("-inf")).to(tl.float32)
        keys = tl.where(values == values, _key(values), _INFINITY)
        largest = tl.max(keys, 0)
        tl.store(maxima + draw * _COLUMNS + columns, largest)
        tl.store(ids + draw * _COLUMNS + columns, tl.min(tl.where(keys == largest[None, :], own, vocabulary), 0))


@triton.jit
def _bound(
    vocabulary: tl.tensor,
    settings: tl.tensor,
    maxima: tl.tensor,
    ids: tl.tensor,
    ranges: tl.tensor,
    tokens: tl.tensor,
) -> None:
    """Writes the likeliest token, and a range: the largest logit, and one below which none survives the cuts.

    A range that ends at infinity says that the token is final.
    """
    draw, columns = tl.program_id(0), tl.arange(0, _COLUMNS)
    settings, maxima = settings + draw * _SETTINGS, maxima + draw * _COLUMNS
    peak, least = tl.full((), float("inf"), tl.float32), tl.full((), float("-inf"), tl.float32)
    if tl.load(settings + _ROW) >= 0:
        keys = tl.load(maxima + columns)
        top = tl.max(keys)
        best = tl.min(tl.where(keys == top, tl.load(ids + draw * _COLUMNS + columns), vocabulary))
        is_finite = tl.abs(top) < _INFINITY
        tl.store(tokens + draw, tl.where(is_finite, best, _NO_TOKEN))
        if is_finite & (tl.load(settings + _COLDNESS) >= 0):
            peak = _value(top)
            scale = _scale(settings, peak)
            top_k, top_p = _cuts(settings, vocabulary)
            if top_k > 0:
                if top_k <= _COLUMNS:  # That many columns each hold a logit as large as this.
                    kth, _ = _bisect(maxima, _COLUMNS, top_k - 1, top, scale, False, True, _COLUMNS)
                    least = _value(kth)
            elif top_p < 1:
                # All that is lighter than this holds less than half of what top-p drops.
                lightest = tl.sum(_weight(_value(keys), scale)) * (1 - top_p).to(tl.float32) / (2 * vocabulary)
                if scale[1] * scale[2] < tl.log(lightest):
                    least = peak + tl.log(lightest) / scale[2]
    tl.store(ranges + 2 * draw, peak)
    tl.store(ranges + 2 * draw + 1, least)


@triton.jit
def _weigh_blocks(
    logits: tl.tensor,
    vocabulary: tl.tensor,
    settings: tl.tensor,
    ranges: tl.tensor,
    masses: tl.tensor,
    counts: tl.tensor,
) -> None:
    """Each block's mass, and how many candidates it has. With no cut before it, min-p applies here."""
    draw, block = tl.program_id(0), tl.program_id(1)
    settings, peak = settings + draw * _SETTINGS, tl.load(ranges + 2 * draw)
    if peak < float("inf"):
        top_k, top_p = _cuts(settings, vocabulary)
        _, weights, is_candidate = _block(logits, vocabulary, settings, ranges + 2 * draw, block)
        min_p = tl.where((top_k > 0) | (top_p < 1), 0.0, tl.load(settings + _MIN_P).to(tl.float32))
        place = draw * tl.num_programs(1) + block
        tl.store(masses + place, tl.sum(_mass(weights, min_p)))
        tl.store(counts + place, tl.sum(is_candidate.to(tl.int32)))


@triton.jit
def _gather_candidates(
    logits: tl.tensor,
    vocabulary: tl.tensor,
    settings: tl.tensor,
    ranges: tl.tensor,
    counts: tl.tensor,
    keys: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """Packs the candidates' keys in order of id. Top-k ranks by logit, and top-p alone by weight."""
    draw, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    settings, peak = settings + draw * _SETTINGS, tl.load(ranges + 2 * draw)
    top_k, top_p = _cuts(settings, vocabulary)
    if (peak < float("inf")) & ((top_k > 0) | (top_p < 1)):
        values, weights, is_candidate = _block(logits, vocabulary, settings, ranges + 2 * draw, block)
        earlier = tl.arange(0, BLOCKS)
        start = tl.sum(tl.load(counts + draw * blocks + earlier, earlier < block, 0))
        places = draw.to(tl.int64) * blocks * _BLOCK + start + tl.cumsum(is_candidate.to(tl.int32), 0) - 1
        tl.store(keys + places, _key(tl.where(top_k > 0, values, weights)), is_candidate)


@triton.jit
def _draw(
    logits: tl.tensor,
    vocabulary: tl.tensor,
    settings: tl.tensor,
    ranges: tl.tensor,
    masses: tl.tensor,
    counts: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """Finds the block that holds the chosen candidate, or with no cut the chosen unit of mass, and then its token."""
    draw, blocks, each = tl.program_id(0), tl.cdiv(vocabulary, _BLOCK), tl.arange(0, BLOCKS)
    settings, peak = settings + draw * _SETTINGS, tl.load(ranges + 2 * draw)
    if peak < float("inf"):
        top_k, top_p = _cuts(settings, vocabulary)
        shares = tl.load(masses + draw * blocks + each, each < blocks, 0)
        total, is_cut = tl.sum(shares), (top_k > 0) | (top_p < 1)
        if is_cut:
            shares = tl.load(counts + draw * blocks + each, each < blocks, 0).to(tl.int64)
            own, count = keys + draw.to(tl.int64) * blocks * _BLOCK, tl.sum(shares).to(tl.int32)
            is_few = count <= 2 * _FEW
            if (top_k > 0) & is_few:
                target = _choose(own, count, total, settings, peak, top_k, True, _FEW)
            elif top_k > 0:
                target = _choose(own, count, total, settings, peak, top_k, True, _MANY)
            elif is_few:
                target = _choose(own, count, total, settings, peak, top_k, False, _FEW)
            else:
                target = _choose(own, count, total, settings, peak, top_k, False, _MANY)
        else:
            target = _point(settings, total)
        block, target = _locate(shares, target)
        _, weights, is_candidate = _block(logits, vocabulary, settings, ranges + 2 * draw, block)
        min_p = tl.load(settings + _MIN_P).to(tl.float32)
        offset, target = _locate(tl.where(is_cut, is_candidate.to(tl.int64), _mass(weights, min_p)), target)
        tl.store(tokens + draw, tl.minimum(block * _BLOCK + offset, vocabulary - 1))


@triton.jit
def _choose(
    keys: tl.tensor,
    count: tl.tensor,
    total: tl.tensor,
    settings: tl.tensor,
    peak: tl.tensor,
    top_k: tl.tensor,
    BY_RANK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The place of the drawn candidate. With top-k they lie by rank. Without, by id, but ties for last come last."""
    scale, top_p = _scale(settings, peak), tl.load(settings + _TOP_P)
    min_p = tl.load(settings + _MIN_P).to(tl.float32)
    top = _key(peak if BY_RANK else tl.full((), 1.0, tl.float32))
    last, above = top, total
    if BY_RANK:
        last, above = _bisect(keys, count, top_k - 1, top, scale, False, BY_RANK, CHUNK)
        total = _mass_above(keys, count, last, 0.0, scale, BY_RANK, CHUNK)
        total += (top_k - above) * _unit(last, scale, BY_RANK)
    if top_p < 1:
        reach = tl.maximum(tl.ceil(top_p * total.to(tl.float64)).to(tl.int64) - 1, 0)
        last, above = _bisect(keys, count, reach, top, scale, True, BY_RANK, CHUNK)
        unit = _unit(last, scale, BY_RANK)
        total = above + ((reach - above) // unit + 1) * unit
    if min_p > 0:
        total = tl.minimum(total, _mass_above(keys, count, -_INFINITY - 1, min_p, scale, BY_RANK, CHUNK))
    target = _point(settings, total)
    if BY_RANK:
        last, above = _bisect(keys, count, target, top, scale, True, BY_RANK, CHUNK)

    is_tied = target >= above
    target = tl.where(is_tied, (target - above) // _unit(last, scale, BY_RANK), target)
    place = tl.zeros((), tl.int32)
    start = tl.zeros((), tl.int32)
    while start < count:
        chunk, exists = _chunk(keys, count, start, CHUNK)
        heavier = tl.where(chunk > last, _mass(_key_weight(chunk, scale, BY_RANK), min_p), 0)
        shares = tl.where(exists, tl.where(is_tied, (chunk == last).to(tl.int64), heavier), 0)
        share = tl.sum(shares)
        if target < share:
            offset, _ = _locate(shares, target)
            place, start = start + offset, count
        else:
            target, start = target - share, start + CHUNK
    return place.to(tl.int64)


@triton.jit
def _bisect(
    keys: tl.tensor,
    count: tl.tensor,
    target: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    BY_MASS: tl.constexpr,
    BY_RANK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The key at which the number or mass of keys, from `high` down, first exceeds `target`; and what lies above it.

    Each end moves to a key that exists, so a few candidates take a few rounds, and none take more than 32.
    """
    low, above = tl.full((), -_INFINITY if BY_RANK else 0, tl.int32), tl.zeros((), tl.int64)
    while low < high:
        pivot = (low & high) + ((low ^ high) >> 1)
        sums = tl.zeros((CHUNK,), tl.int64)
        over, under = high + tl.zeros((CHUNK,), tl.int32), low + tl.zeros((CHUNK,), tl.int32)
        for start in range(0, count, CHUNK):
            chunk, exists = _chunk(keys, count, start, CHUNK)
            is_over = exists & (chunk > pivot)
            sums += tl.where(is_over, _mass(_key_weight(chunk, scale, BY_RANK), 0.0) if BY_MASS else 1, 0)
            over = tl.where(is_over, tl.minimum(over, chunk), over)
            under = tl.where(exists & (chunk <= pivot), tl.maximum(under, chunk), under)
        found = tl.sum(sums)
        if found > target:
            low = tl.min(over)
        else:
            high, above = tl.max(under), found
    return low, above


@triton.jit
def _mass_above(
    keys: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    min_p: tl.tensor,
    scale: tl.tensor,
    BY_RANK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((CHUNK,), tl.int64)
    for start in range(0, count, CHUNK):
        chunk, exists = _chunk(keys, count, start, CHUNK)
        sums += tl.where(exists & (chunk > key), _mass(_key_weight(chunk, scale, BY_RANK), min_p), 0)
    return tl.sum(sums)


@triton.jit
def _locate(shares: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first place at which the running sum exceeds `target`, and how far into its share that is."""
    is_before = tl.cumsum(shares, 0) <= target
    return tl.sum(is_before.to(tl.int32)), target - tl.sum(tl.where(is_before, shares, 0))


@triton.jit
def _point(settings: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The unit of mass that the noise picks."""
    return tl.minimum((tl.load(settings + _NOISE) * total.to(tl.float64)).to(tl.int64), total - 1)


@triton.jit
def _block(
    logits: tl.tensor, vocabulary: tl.tensor, settings: tl.tensor, own_range: tl.tensor, block: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its logits, their weights, and which are candidates."""
    ids, row = block * _BLOCK + tl.arange(0, _BLOCK), tl.load(settings + _ROW).to(tl.int64)
    exists = ids < vocabulary
    values = tl.load(logits + row * vocabulary + ids, exists, float("-inf")).to(tl.float32)
    weights = tl.where(exists, _weight(values, _scale(settings, tl.load(own_range))), 0.0)
    return values, weights, exists & (values >= tl.load(own_range + 1))


@triton.jit
def _chunk(keys: tl.tensor, count: tl.tensor, start: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    places = start + tl.arange(0, CHUNK)
    return tl.load(keys + places, places < count, -_INFINITY), places < count


@triton.jit
def _cuts(settings: tl.tensor, vocabulary: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top_k = tl.load(settings + _TOP_K).to(tl.int32)
    return tl.where(top_k < vocabulary, top_k, 0), tl.load(settings + _TOP_P)


@triton.jit
def _scale(settings: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What turns a logit into a weight."""
    return peak, tl.load(settings + _FLOOR).to(tl.float32), tl.load(settings + _COLDNESS).to(tl.float32)


@triton.jit
def _weight(logits: tl.tensor, scale: tl.tensor) -> tl.tensor:
    peak, floor, coldness = scale
    return tl.minimum(tl.exp(tl.maximum(logits - peak, floor) * coldness), 1.0)  # A GPU's `exp` is approximate.


@triton.jit
def _key_weight(keys: tl.tensor, scale: tl.tensor, BY_RANK: tl.constexpr) -> tl.tensor:
    return _weight(_value(keys), scale) if BY_RANK else tl.maximum(keys, 0).to(tl.float32, bitcast=True)


@triton.jit
def _mass(weights: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    return tl.where(weights >= min_p, weights * _FULL_MASS, 0.0).to(tl.int64)


@triton.jit
def _unit(key: tl.tensor, scale: tl.tensor, BY_RANK: tl.constexpr) -> tl.tensor:
    """One candidate's mass, as a divisor."""
    return tl.maximum(_mass(_key_weight(key, scale, BY_RANK), 0.0), 1)


@triton.jit
def _key(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats. Both zeros give 0."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value(keys: tl.tensor) -> tl.tensor:
    size = tl.abs(keys).to(tl.float32, bitcast=True)
    return tl.where(keys < 0, -size, size)
