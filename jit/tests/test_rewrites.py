"""Each rewrite of a traced graph gives eager's numbers, and leaves alone what only looks like its pattern."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from treadle_jit.backends import rewrites

X = torch.linspace(-1, 1, 30).reshape(5, 6)
ROWS = torch.tensor([0, 2, 2, 1, 0])[:, None]


def gradient_of_slices(*slices):
    def function(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(sum(x[:, each].sin().sum() for each in slices), x)[0]

    return function


def scattered(start, index):
    return lambda x: start().scatter_add_(0, index(), torch.cat([x[:, :2].sin(), x[:, 2:].cos()], 1))


@pytest.mark.parametrize(
    ("function", "operator", "count"),
    [
        (gradient_of_slices(slice(2, 3), slice(0, 2), slice(3, None)), "slice_backward", 0),
        (gradient_of_slices(slice(0, 3), slice(2, 6)), "slice_backward", 2),
        (gradient_of_slices(slice(0, 2), slice(2, 5)), "slice_backward", 2),
        (gradient_of_slices(slice(0, 2), slice(2, 6, 2)), "slice_backward", 2),
        (scattered(lambda: torch.zeros(3, 6), lambda: ROWS.expand(5, 6)), "scatter_add", 2),
        (scattered(lambda: torch.rand(1).mul(0) + X[:3], lambda: ROWS.expand(5, 6)), "scatter_add", 0),
        (scattered(lambda: torch.zeros(3, 6), lambda: (torch.arange(6) % 3).expand(5, 6)), "scatter_add", 0),
        (lambda x: (x.T[:, :1] @ x[:1]).view(-1), "mm", 0),
        (lambda x: x @ x.T, "mm", 1),
        (lambda x: x.view(5, 1, 6).permute(1, 0, 2).view(30).view(5, 6) + 1, "view", 0),
        (lambda x: x.view(5, 2, 3).permute(0, 2, 1).view(5, 3, 2, 1) + 1, "permute", 1),
        (lambda x: x[:, :5].permute(1, 0) + 1, "permute", 1),
    ],
)
def test_rewrite(function, operator, count):
    graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(X)
    rewrites.simplify(graph.graph)
    graph.recompile()
    assert_close(graph(X), function(X))
    assert sum(str(node.target).startswith(f"aten.{operator}.") for node in graph.graph.nodes) == count
