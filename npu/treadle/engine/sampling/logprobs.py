"""The model's own log-probabilities, before temperature, penalties or a grammar."""

from collections.abc import Iterator, Sequence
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
        self._top, self._start, self._text = top, len(echo or ""), TextStream(tokenizer, prompt)
        self._echoed: Iterator[int] = iter(())
        if echo is not None:
            # A prompt that came as token ids is echoed as their decoding.
            decoded = TextStream(tokenizer, [], keep_special=True)
            self._echoed = iter(tokenizer.offsets(echo, prompt) or map(decoded.place, prompt))

    def score(self, token_id: int, logits: Logits | None) -> Logprob:
        if (offset := next(self._echoed, None)) is None:
            offset = self._start + self._text.place(token_id)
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
