import numpy as np
import pytest

from treadle.backends.step import NO_TOKEN, Draw
from treadle.config.sampling import Sampling
from treadle.engine.sampling import sampler
from treadle_common.errors import UserError

LOGITS = np.random.default_rng(0).normal(size=61).astype(np.float32) * 2
DRAWS = 4000


def sample(logits, sampling, *key):
    return sampler.sample(
        logits, Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampler.noise(*key), sampling.min_p)
    )


def expected_shares(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    order = sorted(range(len(logits)), key=lambda token: -logits[token])[: top_k or None]
    weights = np.exp(logits[order].astype(np.float64) / temperature)
    kept = [i for i in range(len(order)) if i == 0 or weights[:i].sum() < top_p * weights.sum()]
    kept = [i for i in kept if weights[i] >= min_p * weights[0]]
    shares = np.zeros(len(logits))
    shares[[order[i] for i in kept]] = weights[kept] / weights[kept].sum()
    return shares


@pytest.mark.parametrize("logits", [LOGITS, LOGITS.round()], ids=["distinct", "tied"])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 5},
        {"temperature": 2.0, "top_p": 0.6},
        {"temperature": 3.0, "top_k": 40, "top_p": 0.8},
        {"temperature": 1.0, "top_k": 1000},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 2.0, "min_p": 0.2},
        {"temperature": 3.0, "top_p": 0.9, "min_p": 0.3},
        {"temperature": 3.0, "top_k": 30, "top_p": 0.9, "min_p": 0.4},
    ],
)
def test_draws_follow_the_distribution(logits, settings):
    sampling, expected = Sampling(**settings), expected_shares(logits, **settings)
    shares = np.bincount([sample(logits, sampling, 7, 0, position) for position in range(DRAWS)], minlength=61) / DRAWS
    assert not shares[expected == 0].any()
    assert (abs(shares - expected) <= 4.5 * np.sqrt(expected / DRAWS) + 1 / DRAWS).all()


def test_seed_choice_and_position_each_key_the_noise():
    flat, sampling = np.zeros(1 << 16, np.float32), Sampling(temperature=1.0)
    keys = [(1, 0, 5), (2, 0, 5), (1, 1, 5), (1, 0, 6), (-1, 0, 5), (2**70, 0, 5), (1, 0, 5)]
    draws = [sample(flat, sampling, *key) for key in keys]
    assert len(set(draws)) == 6
    assert draws[0] == draws[-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-20, 1e-4])
def test_a_tiny_temperature_is_greedy(temperature):
    assert sample(LOGITS, Sampling(temperature=temperature), 0, 0, 0) == LOGITS.argmax()


def test_nan_logits_give_no_token():
    assert sample(np.array([1, np.nan], np.float32), Sampling(), 0, 0, 0) == NO_TOKEN


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 0},
        {"max_new_tokens": 1.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.1},
        {"top_k": -1},
        {"seed": "1"},
        {"stop": [""]},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        Sampling(**settings)
