"""Student's t distribution, for tests on a few dozen samples. Nothing else here needs SciPy."""

import math
import statistics
from collections.abc import Sequence


def margin(values: Sequence[float], error_rate: float) -> float:
    """How far the values' mean exceeds the true mean with probability `error_rate`, which is below 0.5."""
    return quantile(1 - error_rate, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))


def quantile(probability: float, freedom: int) -> float:
    """For a probability from 0.5. The search is over the angle whose tangent is t / sqrt(freedom)."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _within(middle, freedom) < 2 * probability - 1 else (low, middle)
    return math.tan(low) * math.sqrt(freedom)


def _within(angle: float, freedom: int) -> float:
    """The probability of a |t| below the angle's: the integral of cos^(freedom - 1), reduced by parts."""
    sine, cosine = math.sin(angle), math.cos(angle)
    odd = freedom % 2
    total, term = 0.0, cosine if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    return (angle + sine * total) * 2 / math.pi if odd else sine * total
