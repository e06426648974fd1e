"""What a request does to the logits before a token is drawn: penalties, and then biases."""

import collections
from collections.abc import Sequence

import numpy as np

from treadle.backends.step import Logits
from treadle.config.sampling import Sampling


def has_penalties(sampling: Sampling) -> bool:
    counts = sampling.presence_penalty or sampling.frequency_penalty
    return bool(counts or sampling.repetition_penalty != 1 or sampling.logit_bias)


class Penalties:
    """Presence and frequency count the answer's tokens, as OpenAI's do. Repetition counts the prompt's too."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling, biases = sampling, sampling.logit_bias or {}
        self._counts: collections.Counter[int] = collections.Counter()
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._biased, self._biases = np.fromiter(biases, np.intp), np.fromiter(biases.values(), np.float32)

    def apply(self, logits: Logits) -> None:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = logits[ids := np.fromiter(self._seen, np.intp)]
            logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[np.fromiter(self._counts, np.intp)] -= (
                sampling.presence_penalty + sampling.frequency_penalty * counts
            )
        logits[self._biased] += self._biases

    def accept(self, token_id: int) -> None:
        self._counts[token_id] += 1
        self._seen.add(token_id)
