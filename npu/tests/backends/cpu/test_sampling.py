"""The kernel that draws tokens, against the engine's sampler."""

import itertools
import random

import pytest
import torch

from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.library import supported_instruction_sets
from treadle.backends.interface import Setup
from treadle.backends.step import NO_TOKEN, Chunk, Draw, Limits, Step
from treadle.engine.sampling.sampler import sample


@pytest.fixture(autouse=True, params=supported_instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("TREADLE_KERNELS", request.param)


def outputs(logits, draws):
    backend = CpuBackend(Setup(Limits(len(draws), 1, 16, {}), threads=3))
    run = backend.prepare(lambda batch: backend.embed(batch, logits))
    return run(Step([Chunk(range(len(draws)), 0, [], draws)])).rows()


@pytest.mark.parametrize("vocabulary", [1, 301, 9001])
def test_the_same_noise_draws_the_same_token(vocabulary):
    chance = random.Random(0)
    settings = itertools.product([0, 1e-35, 1e-4, 0.7, 2, 1e30], [0, 1, 5, 300, 301, 10**400], [1, 0.93, 0.31, 0])
    draws = [Draw(*each, chance.random(), chance.choice([0, 0, 0.05, 0.6])) for each in settings for _ in range(4)]
    logits = 3 * torch.randn(len(draws), vocabulary, generator=torch.Generator().manual_seed(0))
    logits[::2] = logits[::2].round()  # Ties, at the top and at each cut.
    logits[::3, 1::4] = -torch.inf
    assert outputs(logits, draws) == list(map(sample, logits.numpy(), draws))


@pytest.mark.parametrize("noise", [0.0, 1 - 2**-53])
def test_the_ends_of_the_noise_stay_within_the_cut(noise):
    logits = torch.full((4, 13000), -torch.inf)
    logits[:, [5000, 5001, 5002, 9000, 9001]] = torch.tensor([0.0, 3.0, 1.0, 2.9, -1.0])
    draws = [Draw(1, 2, 1, noise), Draw(1, 0, 0.8, noise), Draw(1, 0, 1, noise, 0.5), Draw(1, 0, 1, noise)]
    assert outputs(logits, draws) == ([9000] * 3 + [9001] if noise else [5001] * 3 + [5000])


@pytest.mark.parametrize("draw", [Draw(0, 0, 1, 0), Draw(1, 0, 1, 0.5), Draw(1, 3, 1, 0.5), Draw(1, 0, 0.5, 0.5)])
def test_logits_that_are_not_finite_give_no_token(draw):
    logits = torch.zeros(4, 5000)
    logits[0, 4999], logits[1, 7], logits[2], logits[3, 9] = torch.nan, torch.inf, -torch.inf, 99
    assert outputs(logits, [draw] * 4) == [NO_TOKEN] * 3 + [9]


def test_a_row_with_no_draw_keeps_its_logits():
    first, second, third = outputs(torch.eye(3), [Draw(0, 0, 1, 0), None, Draw(0, 0, 1, 0)])
    assert (first, second.tolist(), third) == (0, [0, 1, 0], 2)
