"""GPTQ on one matrix."""

import pytest
import torch

from treadle.backends.cpu.library import Kernels
from treadle.runtime.calibration import gptq
from treadle.weights.formats import int4, int8
from treadle_common.errors import TreadleError


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def correlated(tokens, width):
    """Most of their energy lies in a few directions, as a model's activations' does."""
    return torch.randn(tokens, width) / torch.arange(1, width + 1) @ torch.linalg.qr(torch.randn(width, width)).Q


def error(quantised, weights, inputs):
    return float((inputs @ (quantised.restored(weights.shape[1]) - weights).T).norm() / (inputs @ weights.T).norm())


@pytest.mark.parametrize("width", [50, 128, 333])
def test_it_beats_plain_rounding_on_inputs_that_it_has_not_seen(width):
    weights, (seen, unseen) = torch.randn(45, width), correlated(4000, width).chunk(2)
    fitted = gptq.fit(Kernels(2), weights, seen)
    assert error(fitted, weights, unseen) < 0.5 * error(int4.Int4Weight.quantize(weights), weights, unseen)


def test_it_is_the_published_method():
    """The paper's loop, with the inverse of the moments, arrives at the same levels from the same order and scales."""
    weights, inputs = torch.randn(20, 128), correlated(500, 128)
    fitted = gptq.fit(Kernels(1), weights, inputs)
    rotation = torch.block_diag(*[int8.rotation(int8.SIGNS)] * 2)
    rotated = (inputs @ rotation).double()
    moments = rotated.T @ rotated
    order = gptq._order(moments.diagonal())
    inverse = (moments + 0.02 * moments.diagonal().mean() * torch.eye(128))[order][:, order].inverse()
    steps = (fitted.scales * fitted.units[:, None, None])[..., torch.arange(64) // 2 % 2].flatten(1)[:, order]
    left = (weights @ rotation).double()[:, order]
    for k in range(128):
        rounded = (left[:, k] / steps[:, k]).round().clamp(-8, 7) * steps[:, k]
        left -= torch.outer((left[:, k] - rounded) / inverse[k, k], inverse[k])
        inverse -= torch.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    # One value that lies half way between two levels changes the rest of its row.
    assert ((left - fitted.rotated().flatten(1)[:, order]).abs().amax(1) < 1e-4).sum() >= 18


@pytest.mark.parametrize("size", [0, 1e-15, 1e15])
@pytest.mark.parametrize("tokens", [1, 300])
def test_poor_inputs_and_extreme_weights_still_give_a_fair_matrix(size, tokens):
    weights = torch.randn(9, 100) * torch.tensor([0, 1e-20, 1e20, 1, 1, 1, 1, 1, 1])[:, None]
    restored = gptq.fit(Kernels(1), weights, torch.randn(tokens, 100) * size).restored(100)
    assert ((restored - weights).double().norm(dim=1) <= 0.15 * weights.double().norm(dim=1)).all()


def test_inputs_that_are_not_finite_are_refused():
    with pytest.raises(TreadleError, match="not finite"):
        gptq.fit(Kernels(1), torch.randn(4, 8), torch.full((3, 8), torch.inf))
