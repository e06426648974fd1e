"""KL divergence from top log-probabilities, against SciPy's from whole distributions."""

import math

import numpy
import pytest
import scipy.optimize
import scipy.special
import scipy.stats

from treadle_qualify import divergence


def top(logits, count):
    logprobs = scipy.special.log_softmax(logits)
    return {str(token): logprobs[token] for token in numpy.argsort(-logprobs)[:count]}


@pytest.mark.parametrize("noise", [0, 0.1, 1, 10])
def test_it_is_exact_with_every_token_and_a_lower_bound_with_twenty(noise):
    generator = numpy.random.default_rng(0)
    for _ in range(50):
        reference = generator.normal(0, 4, 500)
        engine = reference + generator.normal(0, noise, 500) if noise < 10 else generator.permutation(reference)
        exact = scipy.stats.entropy(scipy.special.softmax(reference), scipy.special.softmax(engine))
        assert divergence.least(top(reference, 500), top(engine, 500)) == pytest.approx(exact, abs=1e-9)
        assert -1e-9 <= divergence.least(top(reference, 20), top(engine, 20)) <= exact + 1e-9


@pytest.mark.parametrize("shared", [{}, {"b": 0.4}])
def test_it_is_the_least_that_the_lists_allow(shared):
    p, q = {"a": 0.6, "b": 0.2, "c": 0.01}, {"y": 0.3, "z": 0.05} | shared
    limits = [(q[token], q[token]) if token in q else (1e-6, 0.05) for token in p]
    best = scipy.optimize.minimize(
        lambda x: scipy.stats.entropy([*p.values(), 0.19], [*x, 1 - sum(x)]), [0.01] * 3, bounds=limits, tol=1e-12
    )
    found = divergence.least(*({token: math.log(chance) for token, chance in each.items()} for each in (p, q)))
    assert found == pytest.approx(best.fun, rel=1e-5)


@pytest.mark.parametrize("wrong", [{}, {"a": math.nan, "b": -1}, {"a": 0, "b": 0}, {"a": 900, "b": -1}])
def test_what_is_no_distribution_has_no_divergence(wrong):
    sound = {"a": -1, "b": -2}
    assert math.isnan(divergence.least(sound, wrong))
    assert math.isnan(divergence.least(wrong, sound))


def test_contexts_are_distinct_beginnings_that_end_after_a_word():
    article = " ".join(f"word{index}," if index % 3 else f"word{index}" for index in range(200))
    found = divergence.contexts([article, "Short."])
    assert (len(set(found)), found[-1]) == (17, "Short.")
    assert all(article.startswith(f"{context} ") and context[-1].isdigit() for context in found[:-1])
