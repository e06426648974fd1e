"""The kernels for other programs' formats, against the gguf package's unpacking, on every instruction set."""

import gguf
import pytest
import torch

from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.library import supported_instruction_sets
from treadle.backends.interface import Setup
from treadle.backends.operands import Layout, Projection
from treadle.backends.step import Chunk, Limits, Step
from treadle.weights.formats.blocks import AFFINE_FORMATS, GGUF_FORMATS, AffineWeight

ROWS = 37
HALF_SCALES = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
every_format = pytest.mark.parametrize("format", [*GGUF_FORMATS.values(), *AFFINE_FORMATS], ids=lambda each: each.name)


@pytest.fixture(autouse=True, params=supported_instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("TREADLE_KERNELS", request.param)
    torch.manual_seed(0)
    torch.set_num_threads(1)


def random_weight(format):
    """And its floats. The first row has every bit set, and the second none, which would overflow 16-bit sums."""
    data = torch.randint(256, (ROWS, 3, format.block), dtype=torch.uint8)
    data = data.repeat(1, 1, 2)[..., : format.block if issubclass(format, AffineWeight) else format.stored_bytes]
    data[0], data[1], data[2], data[3] = 255, 0, 127, 128
    if issubclass(format, AffineWeight):
        levels, zeros = data >> 8 - format.bits, torch.randint(1 << format.bits, (ROWS, 3))
        scales = torch.randn(ROWS, 3).half()
        exact = (levels - zeros[..., None]) * scales.float()[..., None]
        return format.of(levels.flatten(1), scales, zeros), exact.flatten(1)
    if format.name == "MXFP4":
        data[..., 0] = torch.randint(120, 130, (ROWS, 3))
    for at in [] if format.name == "MXFP4" else HALF_SCALES.get(format.name, [0]):
        data[..., at : at + 2] = torch.randn(ROWS, 3, 1).half().view(torch.uint8)
    exact = gguf.quants.dequantize(data.flatten(1).numpy(), gguf.GGMLQuantizationType[format.name])
    return format(data), torch.from_numpy(exact)


def prepared(weight, width, forward):
    backend = CpuBackend(Setup(Limits(ROWS, 1, ROWS, {}), threads=2))
    matrix = backend.matrix(Layout(inputs=width, outputs=(ROWS,), format=type(weight)), [[Projection(weight)]])
    run = backend.prepare(lambda batch: forward(backend, batch, matrix))
    return lambda count: torch.from_numpy(run(Step([Chunk(range(count), 0, [], [None] * count)])).logits).clone()


@every_format
def test_an_embedding_has_the_files_own_numbers(format):
    weight, exact = random_weight(format)
    assert torch.equal(weight.restored(exact.shape[1]), exact)
    assert torch.equal(prepared(weight, exact.shape[1], CpuBackend.embed)(ROWS), exact)


@every_format
def test_a_product_rounds_only_its_inputs_and_the_same_for_any_rows(format):
    weight, exact = random_weight(format)
    runs = torch.randint(-127, 128, (20, exact.shape[1] // 16, 16))
    runs[0], runs[1], runs[2:, :, 5] = 127, -127, 127
    x = (runs * 2.0 ** torch.randint(-3, 3, (20, runs.shape[1], 1))).flatten(1)  # Which rounding leaves as they are.
    run = prepared(weight, x.shape[1], lambda backend, batch, matrix: backend.linear(backend.embed(batch, x), matrix))
    whole, sizes = run(20), x.abs().sum(1, keepdim=True) * exact.abs().amax(1).clamp(min=exact.abs().mean())
    assert ((whole - x.double() @ exact.double().T).abs() <= 1e-6 * sizes).all()
    for count in range(1, 10):
        assert torch.equal(run(count), whole[:count])


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_shows(fault):
    (weight, _), x = random_weight(GGUF_FORMATS["Q8_0"]), torch.randn(2, 96)
    x[0, 70] = fault
    out = prepared(weight, 96, lambda backend, batch, matrix: backend.linear(backend.embed(batch, x), matrix))(2)
    assert not out[0].isfinite().any()
    assert out[1].isfinite().all()
