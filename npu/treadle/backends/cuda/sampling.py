"""The engine's sampler, for a batch on the device. Candidates lie in the same order, so a noise picks the same."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.backends.step import NO_TOKEN, Draw

_COLDEST = 1e-30
_GREEDY = Draw(temperature=1.0, top_k=1, top_p=1.0, noise=0.0)
# A draw takes about 50 bytes for each logit, and the cache has the rest of the memory.
_LOGITS_AT_ONCE = 1 << 24


class Sampler:
    """Made before the step is launched, because the copy of its settings waits for the device."""

    def __init__(self, draws: Sequence[Draw], device: torch.device) -> None:
        self._settings: Tensor | None = None
        if any(draw.temperature >= _COLDEST for draw in draws):
            draws = [draw if draw.temperature >= _COLDEST else _GREEDY for draw in draws]
            rows = [(max(-80 * t, -1e38), 1 / t, min(top_k, 2**31), *rest) for t, top_k, *rest in draws]
            self._settings = torch.tensor(rows, dtype=torch.float64, device=device)
        self._cuts = any(draw.top_k or draw.top_p < 1 for draw in draws)

    def __call__(self, logits: Tensor) -> Tensor:
        """A token for each row, or NO_TOKEN if its largest logit is not finite."""
        peaks, tokens = logits.max(dim=1)
        if self._settings is not None:
            count = max(_LOGITS_AT_ONCE // logits.shape[1], 1)
            parts = (slice(start, start + count) for start in range(0, len(logits), count))
            tokens = torch.cat([self._draw(logits[rows].float(), peaks[rows], self._settings[rows]) for rows in parts])
        return tokens.masked_fill(~(peaks.abs() < torch.inf), NO_TOKEN)

    def _draw(self, logits: Tensor, peaks: Tensor, settings: Tensor) -> Tensor:
        floor, coldness, top_k, top_p, noise, min_p = settings.split(1, dim=1)
        weights = (torch.maximum(logits - peaks[:, None], floor.float()) * coldness.float()).exp()
        if self._cuts:
            return _draw_from_likeliest(logits, weights, top_k, top_p, noise, min_p.float())[:, 0]
        totals = weights.masked_fill(weights < min_p.float(), 0).cumsum(1, dtype=torch.float64)
        return _first_above(totals, noise * totals[:, -1:])[:, 0]


def _draw_from_likeliest(
    logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor, noise: Tensor, min_p: Tensor
) -> Tensor:
    """With top-k, candidates lie by rank. Without, they lie by id, but those that tie for last place come last."""
    vocabulary = logits.shape[1]
    by_rank = (top_k > 0) & (top_k < vocabulary)
    ids = torch.where(by_rank, logits, weights).sort(dim=1, descending=True, stable=True).indices
    ranked = weights.gather(1, ids)
    totals = ranked.cumsum(1, dtype=torch.float64)
    last = top_k.masked_fill(~by_rank, vocabulary).long() - 1
    last_of_nucleus = (totals < top_p * totals.gather(1, last)).sum(1, keepdim=True)
    last = torch.where(top_p < 1, torch.minimum(last_of_nucleus, last), last)
    lightest = ranked.gather(1, last).masked_fill(top_p >= 1, 0)
    last = torch.minimum(last, (ranked >= min_p).sum(1, keepdim=True).clamp(min=1) - 1)
    target = noise * totals.gather(1, last)
    drawn_by_rank = ids.gather(1, torch.minimum(_first_above(totals, target), last))

    heavier = weights.masked_fill((weights <= lightest) | (weights < min_p), 0).cumsum(1, dtype=torch.float64)
    return torch.where(by_rank | (target >= heavier[:, -1:]), drawn_by_rank, _first_above(heavier, target))


def _first_above(totals: Tensor, targets: Tensor) -> Tensor:
    return torch.searchsorted(totals, targets, right=True).clamp(max=totals.shape[1] - 1)
