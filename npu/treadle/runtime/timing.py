"""One request's step times, summed up. All times are in seconds."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from treadle_common.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Timing:
    """All but `first_token` are of the decode steps, and None where there were none."""

    first_token: float | None = None
    decode_steps: int = 0
    decode_tokens: int = 0
    mean_token: float | None = None
    """All the decode time over all the decoded tokens, stalls included."""
    trimmed_token: float | None = None
    """cann-recipes-infer's figure, which leaves the outlying steps' times out."""
    mean_step: float | None = None
    p50: float | None = None
    """The percentiles are of step times: the gaps that a reader of the stream sees."""
    p90: float | None = None
    p99: float | None = None

    def describe(self) -> str:
        if self.first_token is None:
            return "no steps ran"
        first = f"first token {_ms(self.first_token)} ms"
        if not self.decode_steps:
            return f"{first}; no decode steps"
        return (
            f"{first}; {_ms(self.mean_token)} ms a token ({_ms(self.trimmed_token)} without outliers); "
            f"{_ms(self.mean_step)} ms a step (p50 {_ms(self.p50)}, p90 {_ms(self.p90)}, p99 {_ms(self.p99)})"
        )


def summarize(step_seconds: Sequence[float], step_tokens: Sequence[int]) -> Timing:
    """The first step is the prefill. With drafting, a decode step may yield several tokens."""
    if len(step_seconds) != len(step_tokens):
        raise UserError(f"{len(step_seconds)} step times came with {len(step_tokens)} token counts")
    if len(step_seconds) < 2:
        return Timing(first_token=step_seconds[0] if step_seconds else None)
    steps, tokens = sorted(step_seconds[1:]), sum(step_tokens[1:])
    return Timing(
        first_token=step_seconds[0],
        decode_steps=len(steps),
        decode_tokens=tokens,
        mean_token=math.fsum(steps) / tokens if tokens else None,
        trimmed_token=trimmed_token_time(steps, tokens) if tokens else None,
        mean_step=statistics.fmean(steps),
        p50=_percentile(steps, 50),
        p90=_percentile(steps, 90),
        p99=_percentile(steps, 99),
    )


def trimmed_token_time(decode_seconds: Sequence[float], tokens: float) -> float:
    """The mean of the steps that are not above Q3 + 1.5 IQR, over the mean number of tokens in a step."""
    steps = sorted(decode_seconds)
    q1, q3 = _percentile(steps, 25), _percentile(steps, 75)
    return statistics.fmean(step for step in steps if step <= q3 + 1.5 * (q3 - q1)) * len(steps) / tokens


def _percentile(ordered: Sequence[float], percent: int) -> float:
    """Interpolates linearly, as numpy does."""
    index, rest = divmod((len(ordered) - 1) * percent, 100)
    return ordered[index] + (ordered[index + 1] - ordered[index]) * rest / 100 if rest else ordered[index]


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.2f}"
