"""The operators of sparse attention, which pick single rows of a cache, in plain torch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treadle.backends import defaults
from treadle.backends.operands import Cache, Compression, Rotary, Selection, TokenSpec
from treadle.backends.step import PAGE_SIZE, Step

_QUERIES_AT_ONCE = 16  # Each makes a large tensor.


def write_tokens(step: Step, x: Tensor, cache: Cache[TokenSpec]) -> None:
    _store(cache, torch.cat([places[-1:] for places in _seen(step, cache)]), x)


def write_compressed(step: Step, recent: Selection[Tensor], how: Compression, cache: Cache[TokenSpec]) -> None:
    """Caches a key for each run that a token ends. A row of `recent` has a token's values, and then its gates."""
    stride, width = cache.spec.stride, cache.spec.width
    for position, own, places in zip(step.positions, recent.places.long(), _seen(step, cache), strict=True):
        if (position + 1) % stride:
            continue
        rows = recent.cache.tensors[0][own[own >= 0]].float().view(-1, stride, 2, how.bias.shape[1])
        rows = torch.stack([rows[:, :, 0], rows[:, :, 1] + how.bias], dim=2)
        values, gates = torch.cat([*rows[:-1, ..., :width], rows[-1, ..., -width:]]).unbind(1)
        key = defaults.rms_norm((values * gates.softmax(0)).sum(0, keepdim=True), how.norm)
        angles = (position + 1 - stride) * how.frequencies[None]
        angles = torch.cat([angles.cos(), angles.sin()], dim=1) * how.magnitude
        _store(cache, places[-1:], defaults.rotate(key, angles, Rotary(width, width - angles.shape[1], True)))


def latest_tokens(step: Step, cache: Cache[TokenSpec], count: int) -> Tensor:
    """The places of the last `count` rows that are complete at each token."""
    return _padded([places[-count:] for places in _seen(step, cache)], count)


def select_tokens(step: Step, queries: Tensor, weights: Tensor, cache: Cache[TokenSpec], count: int) -> Tensor:
    """The places of the best `count`, and of equals the earlier.

    A row's merit is the sum, by `weights`, of its positive products with the heads' queries.
    """
    heads, selected = queries.float().unflatten(1, (weights.shape[1], -1)), []
    for own, own_weights, places in zip(heads, weights.float(), _seen(step, cache), strict=True):
        merits = (cache.tensors[0][places].float() @ own.T).relu() @ own_weights
        selected.append(places[merits.argsort(descending=True, stable=True)[:count].sort().values])
    return _padded(selected, count)


def attend_selected(
    queries: Tensor, ends: Tensor | None, selections: Sequence[Selection[Tensor]], scale: float, sinks: Tensor | None
) -> Tensor:
    """Attention of heads that share their keys, each of which starts with its value.

    `queries` is `[tokens, heads, value width]`. If a key is longer, its rest meets the last values of a head of `ends`.
    """
    rank, mixes = queries.shape[2], []
    joined = queries if ends is None else torch.cat([queries, ends[..., rank - selections[0].cache.spec.width :]], -1)
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        places = [own[:, (own >= 0).any(0)] for own in (each.places[rows].long() for each in selections)]
        unused = torch.cat(places, dim=1) < 0
        keys = torch.cat([each.cache.tensors[0][own] for each, own in zip(selections, places, strict=True)], dim=1)
        keys = keys.float().masked_fill(unused[..., None], 0)
        scores = (joined[rows].float() @ keys.mT * scale).masked_fill(unused[:, None], -torch.inf)
        mix = scores.softmax(-1) @ keys[..., :rank]
        mixes.append(mix if sinks is None else mix * (scores.logsumexp(-1) - sinks).sigmoid()[..., None])
    return torch.cat(mixes).flatten(1).to(queries.dtype)


def _seen(step: Step, cache: Cache[TokenSpec]) -> Iterator[Tensor]:
    """For each token, the places of the rows that are complete once it has come."""
    spec, device = cache.spec, cache.tensors[0].device
    for chunk in step.chunks:
        end, pages = chunk.start + len(chunk.token_ids), torch.tensor(chunk.tables[cache.group], device=device)
        lasts = torch.arange(1, end // spec.stride + 1, device=device) * spec.stride - 1
        places = pages[lasts // PAGE_SIZE] * spec.page_rows + lasts % PAGE_SIZE // spec.stride
        yield from (places[: (position + 1) // spec.stride] for position in range(chunk.start, end))


def _padded(places: Sequence[Tensor], count: int) -> Tensor:
    return torch.stack([torch.nn.functional.pad(own, (0, count - len(own)), value=-1) for own in places]).int()


def _store(cache: Cache[TokenSpec], places: Tensor, rows: Tensor) -> None:
    (held,) = cache.tensors
    largest = torch.finfo(held.dtype).max
    held[places] = rows.float().clamp(-largest, largest).to(held.dtype)
