"""The device's sampler against the host's. It is plain torch, so it also runs on the CPU."""

import itertools
import random

import pytest
import torch
from torch.overrides import TorchFunctionMode

from treadle.backends.cuda import sampling
from treadle.backends.cuda.sampling import Sampler
from treadle.backends.step import Draw
from treadle.engine.sampling.sampler import sample

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

TEMPERATURES = [0, 1e-35, 1e-4, 0.7, 2, 1e30]
CUTS = list(itertools.product([0, 1, 5, 300, 301, 10**30], [1, 0.93, 0.31, 0]))


def on_device(logits, draws, device):
    return Sampler(draws, torch.device(device))(logits.to(device)).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("temperatures", "cuts"),
    [([0], CUTS), (TEMPERATURES[2:], [(0, 1)] * 20), (TEMPERATURES, CUTS)],
    ids=["greedy", "uncut", "mixed"],
)
def test_the_same_noise_draws_the_same_token(device, dtype, temperatures, cuts):
    noises = random.Random(0)
    draws = [
        Draw(temperature, *cut, noises.random(), noises.choice([0, 0, 0.05, 0.6]))
        for temperature in temperatures
        for cut in cuts
        for _ in range(6)
    ]
    logits = 2 * torch.randn(len(draws), 301, generator=torch.Generator().manual_seed(0))
    logits[::2] = logits[::2].round()  # Ties, at the top and at each cut.
    logits[::3, 1::4] = -torch.inf
    logits = logits.to(dtype)
    expected = [sample(row.float().numpy(), draw) for row, draw in zip(logits, draws, strict=True)]
    assert on_device(logits, draws, device) == expected


@pytest.mark.parametrize("top_p", [1, 0.9])
def test_many_rows_draw_the_same_tokens_in_bounded_memory(device, top_p, monkeypatch):
    sizes = []

    class Sizes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(sampling, "_LOGITS_AT_ONCE", 1000)
    logits = torch.randn(11, 301, generator=torch.Generator().manual_seed(0))
    draws = [Draw(0.5 + row / 10, 0, top_p, row / 11) for row in range(11)]
    sampler, held = Sampler(draws, torch.device(device)), logits.to(device)
    with Sizes():
        tokens = sampler(held)
    assert tokens.tolist() == list(map(sample, logits.numpy(), draws))
    assert max(sizes) == 3 * 301


@pytest.mark.parametrize("noise", [0.0, 1 - 2**-53])
def test_the_ends_of_the_noise_stay_within_the_cut(device, noise):
    logits = torch.tensor([[0.0, 3.0, 1.0, 2.9, -1.0]] * 2)
    assert set(on_device(logits, [Draw(1, 2, 1, noise), Draw(1, 0, 0.8, noise)], device)) == {3 if noise else 1}


@pytest.mark.parametrize("draw", [Draw(0, 0, 1, 0.5), Draw(1, 0, 1, 0.5), Draw(1, 3, 0.9, 0.5), Draw(1, 0, 0.9, 0.5)])
def test_a_row_that_is_not_finite_gives_minus_one_and_harms_no_other(device, draw):
    logits = torch.zeros(4, 50)
    logits[0, 7], logits[1, 9], logits[2], logits[3, 11] = torch.nan, torch.inf, -torch.inf, 30
    assert on_device(logits, [draw] * 4, device) == [-1, -1, -1, 11]
