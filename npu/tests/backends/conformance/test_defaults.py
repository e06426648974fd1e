"""The CPU kernels of the operators that have a default, against that default, in rows wide enough for many vectors."""

import pytest
import torch

from npu.tests.backends.conformance.targets import Target
from npu.tests.backends.conformance.test_operators import RECURRENCE, ROWS, norm_of, randoms, source, wanted
from treadle.backends.operands import Decay, Norm, Scan, SlotSpec

CPU = Target("cpu", "cpu", "float32", "replay")
BY_ROW = {
    "layer_norm": lambda b, x, y: b.layer_norm(x, norm_of(b, 1050), randoms(1050)),
    "norm_groups": lambda b, x, y: b.norm_groups(x, Norm(randoms(3, 301), 0.1), 19),
    "multiply": lambda b, x, y: b.multiply(b.multiply(x, y), b.columns(y, 1040, 21)),
    "scale": lambda b, x, y: b.scale(x, 0.3, y),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_an_operator_on_rows(name):
    def build(backend):
        x, y = wanted(backend, 1050), wanted(backend, 1050, seed=2)
        return lambda batch: BY_ROW[name](backend, x(batch), y(batch))

    CPU.check(build, ROWS)


@pytest.mark.parametrize("shape", [(4, 35, 11), (2, 64, 128)], ids=str)
@pytest.mark.parametrize("operator", ["channel_delta_rule", "selective_scan"])
def test_a_recurrence(operator, shape):
    heads, rows, columns = shape
    width, is_scan = heads * rows + 2 * 2 * columns, operator == "selective_scan"

    def build(backend):
        x, by_head, by_column = (source(backend, each, each) for each in (width, heads, heads * columns))
        decay = Decay(-(randoms(heads, seed=3) - 2).exp(), randoms(heads if is_scan else heads * columns, seed=4))
        inputs, matrices = backend.cache(SlotSpec((2, width))), backend.cache(SlotSpec(shape))
        matrices.tensors[0].fill_(torch.nan)  # As an earlier request might have left it.
        taps, bias, scan = randoms(3, width), randoms(width), Scan(decay, randoms(heads, seed=5), (0.1, 2.0))

        def forward(batch):
            mixed = backend.convolve(batch, x(batch), taps, inputs, bias, silu=is_scan)
            if is_scan:
                return backend.selective_scan(batch, mixed, by_head(batch), scan, matrices)
            return backend.channel_delta_rule(batch, mixed, by_head(batch), by_column(batch), decay, matrices)

        return forward

    CPU.check(build, RECURRENCE)
