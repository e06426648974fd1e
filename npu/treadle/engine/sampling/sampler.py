"""Chooses a token from logits."""

import hashlib

import numpy as np
import numpy.typing as npt

from treadle.backends.step import NO_TOKEN, Draw, Logits

NOT_FINITE = "the model's logits are not finite: its weights are damaged, or its dtype is too narrow"


def noise(seed: int, choice: int, position: int) -> float:
    """A uniform number in [0, 1). It has no state, so batching, preemption and drafting cannot shift it."""
    digest = hashlib.blake2b(b"%d,%d,%d" % (seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample(logits: Logits | int, draw: Draw) -> int:
    """Applies temperature, top-k, top-p and min-p, in that order, to `[vocabulary]` logits. Ties go to the lower id.

    Logits that are not finite give NO_TOKEN. What a device has already drawn is passed on.
    """
    if isinstance(logits, int):
        return logits
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return NO_TOKEN
    # A smaller temperature rounds to 0 in float32.
    if draw.temperature < 1e-30:
        return best

    ids = likeliest(logits, draw.top_k) if 0 < draw.top_k < len(logits) else None
    weights = (logits if ids is None else logits[ids]) - logits[best]
    # The floor changes no sum, and keeps overflow and slow subnormal numbers away.
    np.maximum(weights, np.float32(max(-80 * draw.temperature, -1e38)), out=weights)
    weights *= np.float32(1 / draw.temperature)
    np.exp(weights, out=weights)
    if draw.top_p < 1 and ids is None:
        ids = _nucleus(weights, draw.top_p)
        weights = weights[ids]
    elif draw.top_p < 1:  # The top k are sorted, so their nucleus is a prefix.
        totals = weights.cumsum(dtype=np.float64)
        weights = weights[: totals.searchsorted(draw.top_p * totals[-1]) + 1]
    if draw.min_p:
        weights[weights < np.float32(draw.min_p)] = 0
    totals = weights.cumsum(dtype=np.float64)
    drawn = int(totals.searchsorted(draw.noise * totals[-1], side="right"))
    return drawn if ids is None else int(ids[drawn])


def likeliest(logits: Logits, count: int) -> npt.NDArray[np.intp]:
    """The ids of the `count` largest logits, largest first."""
    # The maxima of columns give a cheap bound that few more than `count` pass. Those of rows would give a loose one,
    # because a vocabulary's common tokens are neighbours.
    columns = min(max(1024, 4 * count), len(logits))
    maxima = np.maximum.reduce(logits[: len(logits) // columns * columns].reshape(-1, columns))
    maxima.partition(-count)
    ids: npt.NDArray[np.intp] = (logits >= maxima[-count]).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def _nucleus(weights: Logits, share: float) -> npt.NDArray[np.intp]:
    """The fewest heaviest indices that hold `share` of the weight."""
    total = float(weights.sum())
    # What lies under this bound weighs less than 1 - share in all, and need not be sorted.
    ids = np.flatnonzero(weights >= min(1.0, total * (1 - share) / len(weights)))
    heaviest = np.sort(weights[ids])[::-1]
    count = min(int(heaviest.cumsum(dtype=np.float64).searchsorted(share * total)) + 1, len(ids))
    above, tied = (ids[compare(weights[ids], heaviest[count - 1])] for compare in (np.greater, np.equal))
    return np.concatenate([above, tied[: count - len(above)]])
