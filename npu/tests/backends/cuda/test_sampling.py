"""The device's sampler against the host's."""

import itertools
import random

import numpy as np
import pytest
import torch

from npu.tests.backends.conformance.targets import interpreted
from treadle.backends.cuda.sampling import Sampler
from treadle.backends.step import NO_TOKEN, Draw
from treadle.engine.sampling.sampler import sample

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)

TEMPERATURES = [0, 1e-35, 1e-20, 1e-4, 0.7, 2, 1e30, 1e300]
TOP_PS = [1, 0.93, 0.31, 0]


def on_device(logits, draws, device):
    sampler = Sampler(len(draws), torch.device(device))
    sampler.load([*enumerate(draws)], len(draws))
    sampler(logits.to(device), len(draws))
    return sampler.tokens.tolist()


def check(device, dtype, vocabulary, settings, spread=2, rounding=0):
    """`rounding` is how far the host's top-p and noise may be moved, where one token weighs next to nothing."""
    noises = random.Random(0)
    draws = [Draw(*each, noises.random(), noises.choice([0, 0, 0.05, 0.6, 1])) for each in settings]
    logits = spread * torch.randn(len(draws), vocabulary, generator=torch.Generator().manual_seed(0))
    for row in logits:
        if noises.random() < 1 / 2:
            row.round_()  # Ties, at the top and at each cut, and zeros of both signs.
        if noises.random() < 1 / 3:
            row[1::4] = -torch.inf
        if noises.random() < 1 / 3:
            row -= 40
    logits = logits.to(dtype)
    for row, draw, token in zip(logits.float().numpy(), draws, on_device(logits, draws, device), strict=True):
        shifts = itertools.product({0, -rounding, rounding}, {0, -rounding, rounding} if draw.top_p < 1 else {0})
        near = {sample(row, draw._replace(noise=draw.noise + x, top_p=draw.top_p + y)) for x, y in shifts}
        assert token in near, draw


def test_the_same_noise_draws_the_same_token(device):
    settings = [*itertools.product(TEMPERATURES, [0, 0, 1, 5, 300, 301, 10**30], TOP_PS)]
    check(device, torch.float32, 301, settings if device == "cuda" else random.Random(0).sample(settings, 24))


def test_candidates_that_fill_several_blocks(device):
    check(device, torch.bfloat16, 9001, [(1, 0, 1), (3, 0, 0.9), (0.7, 40, 0.9), (2, 5000, 1)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_mix_of_settings(device, dtype):
    check(device, dtype, 1500, [*itertools.product(TEMPERATURES[2:], [0, 0, 1, 5, 1024, 1025, 1499], TOP_PS)])


@pytest.mark.slow
@pytest.mark.parametrize(("vocabulary", "spread"), [(128256, 4), (151936, 1), (262144, 3)])
def test_real_vocabularies(device, vocabulary, spread):
    settings = [(0, 0, 1), (1, 0, 1), (0.6, 0, 0.9), (1, 0, 0.95), (0.7, 20, 0.8), (1, 64, 0.95), (1, 2000, 1)]
    check(device, torch.bfloat16, vocabulary, settings, spread, rounding=1e-6 if device == "cuda" else 0)


@pytest.mark.parametrize("noise", [0.0, 1 - 2**-53])
def test_the_ends_of_the_noise_stay_within_the_cut(device, noise):
    logits = torch.tensor([[-np.inf, 3.0, 1.0, 2.9, -1.0]] * 3)
    draws = [Draw(1, 2, 1, noise), Draw(1, 0, 0.8, noise), Draw(1, 0, 1, noise, 0.5)]
    assert on_device(logits, draws, device) == [3 if noise else 1] * 3


@pytest.mark.parametrize("draw", [Draw(0, 0, 1, 0.5), Draw(1, 0, 1, 0.5), Draw(1, 3, 0.9, 0.5), Draw(1, 0, 0.9, 0.5)])
def test_a_row_that_is_not_finite_gives_no_token_and_harms_no_other(device, draw):
    logits = torch.zeros(5, 50)
    logits[0, 7], logits[1, 8], logits[2, 9] = torch.nan, -torch.nan, torch.inf
    logits[3], logits[4, 11] = -torch.inf, 30
    assert on_device(logits, [draw] * 5, device) == [NO_TOKEN] * 4 + [11]
