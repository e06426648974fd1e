import random

import numpy as np
import pytest

from treadle.runtime.timing import Timing, summarize

STALLED = [1, 0.1, 0.1, 0.1, 0.1, 1]


def test_a_stall_shows_in_all_but_the_trimmed_figure():
    timing = summarize(STALLED, [1] * 6)
    assert (timing.first_token, timing.mean_token, timing.trimmed_token) == pytest.approx((1, 0.28, 0.1))
    assert timing.describe() == (
        "first token 1000.00 ms; 280.00 ms a token (100.00 without outliers); "
        "280.00 ms a step (p50 100.00, p90 640.00, p99 964.00)"
    )


def test_steps_of_several_tokens():
    timing = summarize(STALLED, [1, 2, 1, 3, 2, 2])
    assert (timing.mean_step, timing.mean_token, timing.trimmed_token) == pytest.approx((0.28, 0.14, 0.05))


def test_no_decode():
    assert summarize([0.5], [1]) == Timing(first_token=0.5)
    assert summarize([0.5], [1]).describe() == "first token 500.00 ms; no decode steps"
    assert summarize([], []).describe() == "no steps ran"
    assert summarize([1, 1], [1, 0]).mean_token is None
    with pytest.raises(ValueError, match="2 step times came with 1 token counts"):
        summarize([1, 1], [1])


@pytest.mark.parametrize("steps", [1, 2, 3, 10, 101])
def test_against_numpy(steps):
    generator = random.Random(steps)
    seconds = np.array([generator.lognormvariate(0, 2) for _ in range(steps)])
    timing = summarize([9.0, *seconds], [1] * (steps + 1))
    assert [timing.p50, timing.p90, timing.p99] == pytest.approx(np.percentile(seconds, [50, 90, 99]))
    q1, q3 = np.percentile(seconds, [25, 75])
    assert timing.trimmed_token == pytest.approx(seconds[seconds <= q3 + 1.5 * (q3 - q1)].mean())
