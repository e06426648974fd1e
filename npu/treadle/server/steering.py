"""What a request does to the logits before a token is drawn: penalties, then biases, then a grammar's mask."""

import collections
from collections.abc import Sequence

import llguidance
import numpy as np

from treadle.server.bodies import Generate
from treadle.server.grammar import Constraint
from treadle.step import Logits


def is_steered(body: Generate, grammar: llguidance.LLMatcher | None) -> bool:
    penalised = body.presence_penalty or body.frequency_penalty or body.repetition_penalty != 1
    return bool(penalised or body.logit_bias or grammar)


class Steering:
    """Presence and frequency count the answer's tokens, as OpenAI's do. Repetition counts the prompt's too."""

    def __init__(self, body: Generate, grammar: llguidance.LLMatcher | None, prompt: Sequence[int]) -> None:
        self._body = body
        self._constraint = Constraint(grammar) if grammar else None
        self._counts: collections.Counter[int] = collections.Counter()
        self._seen = set(prompt) if body.repetition_penalty != 1 else set()
        self._biased = np.fromiter(body.logit_bias, np.intp)
        self._biases = np.fromiter(body.logit_bias.values(), np.float32)

    def apply(self, logits: Logits) -> Logits:
        body, logits = self._body, logits.copy()
        if body.repetition_penalty != 1:
            ids = np.fromiter(self._seen, np.intp)
            seen = logits[ids]
            logits[ids] = np.where(seen > 0, seen / body.repetition_penalty, seen * body.repetition_penalty)
        if body.presence_penalty or body.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[np.fromiter(self._counts, np.intp)] -= body.presence_penalty + body.frequency_penalty * counts
        logits[self._biased] += self._biases
        if self._constraint:
            self._constraint.mask(logits)
        return logits

    def accept(self, token_id: int) -> None:
        self._counts[token_id] += 1
        self._seen.add(token_id)
        if self._constraint:
            self._constraint.accept(token_id)
