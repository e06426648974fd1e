"""The model's own log-probabilities, before temperature, penalties or a grammar."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treadle.backends.step import Logits
from treadle.engine.sampling.sampler import NOT_FINITE, likeliest
from treadle.text.stream import TextStream
from treadle.text.tokenizer import Tokenizer
from treadle_common.errors import TreadleError

_IMPOSSIBLE = -9999.0  # JSON has no infinity.


@dataclass(frozen=True)
class Logprob:
    token_id: int
    offset: int
    """Where the token starts in the text."""
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    top: list[tuple[int, float]]
    """Likeliest first."""


class Scorer:
    """Scores one answer's tokens in order: the prompt's, if it is echoed, and then its own."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], echo: str | None, top: int) -> None:
        self._tokenizer, self._echo, self._top = tokenizer, echo or "", top
        self._to_echo = 0 if echo is None else len(prompt)
        self._text = TextStream(tokenizer, prompt if echo is None else [], stops=())
        self._offset = 0

    def score(self, token_id: int, logits: Logits | None) -> Logprob:
        offset = self._offset
        self._advance(token_id)
        if logits is None:
            return Logprob(token_id, offset, None, [])
        best = logits.max()
        if not np.isfinite(best):
            raise TreadleError(NOT_FINITE)
        # The floor changes no sum, and keeps slow subnormal numbers away.
        total = np.exp(np.maximum(logits - best, np.float32(-80))).sum(dtype=np.float64)
        top = likeliest(logits, min(self._top, len(logits))).tolist() if self._top else []
        # One expression for all, because clients tell a greedy token by comparing these for equality.
        values = np.maximum(logits[[token_id, *top]].astype(np.float64) - best - np.log(total), _IMPOSSIBLE).tolist()
        return Logprob(token_id, offset, values[0], list(zip(top, values[1:], strict=True)))

    def _advance(self, token_id: int) -> None:
        text = self._text.push([token_id], is_last=False)
        self._offset += len(text)
        if not self._to_echo:
            return
        self._to_echo -= 1
        if not self._to_echo:
            self._offset = len(self._echo)
        elif not text and not self._tokenizer.decode([token_id]):
            # A special token takes room if the prompt spelt it, and none if the tokenizer added it.
            name = self._tokenizer.decode([token_id], keep_special=True)
            self._offset += len(name) * self._echo.startswith(name, self._offset)
