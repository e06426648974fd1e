"""The search on a module that lives on a GPU."""

import pytest
import torch
from torch import nn

import treadle_jit as jit


@pytest.mark.gpu
def test_the_winner_agrees_with_eager_on_other_inputs():
    module = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4)).cuda().eval()
    example, other = torch.randn(2, 8, 16).cuda()
    fast = jit.optimize(module, (example,), progress=False)
    with torch.no_grad():
        torch.testing.assert_close(fast(other), module(other), atol=1e-4, rtol=1e-4)
