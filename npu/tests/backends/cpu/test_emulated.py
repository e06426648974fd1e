"""The AVX-512 and Arm products, built on SIMDe's stand-ins for their intrinsics, give the very bits of AVX2's.

test_kernels.py checks those against torch, and runs the real libraries on a processor that has them.
"""

import ctypes
from pathlib import Path

import pytest
import torch

from treadle.backends.cpu import library
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.interface import Setup
from treadle.backends.operands import Layout, Projection, Routing
from treadle.backends.step import Chunk, Limits, Step
from treadle.weights.formats import int4, int8

LIBRARIES = Path(__file__).parent / "emulated"

pytestmark = [
    pytest.mark.skipif(not LIBRARIES.exists(), reason="needs the emulated libraries that Bazel builds"),
    pytest.mark.skipif("avx2" not in library.supported_instruction_sets(), reason="they are built on AVX2"),
]


@pytest.fixture(params=["avx512_vnni", "arm_dotprod"])
def compare(request, monkeypatch):
    """Asserts that `operator(backend, rows)` gives the same bits under the emulated library as under AVX2's."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    monkeypatch.setenv("TREADLE_KERNELS", "avx2")
    real, emulated = library.FOLDER / "libkernels_avx2.so", LIBRARIES / f"libkernels_{request.param}.so"
    load = library._load.__wrapped__

    def run(path, operator, inputs):
        with monkeypatch.context() as patch:
            patch.setattr(ctypes, "CDLL", lambda _, open_library=ctypes.CDLL: open_library(str(path)))
            patch.setattr(library, "_load", load)
            backend = CpuBackend(Setup(Limits(len(inputs), 1, 16, {}), threads=2))
        assert backend._kernels._library._name == str(path)
        run_step = backend.prepare(lambda batch: operator(backend, backend.embed(batch, inputs)))
        return torch.from_numpy(run_step(Step([Chunk(range(len(inputs)), 0, [], [None] * len(inputs))])).logits).clone()

    def check(operator, inputs):
        expected = run(real, operator, inputs)
        assert expected.any()
        assert torch.equal(run(emulated, operator, inputs), expected)

    return check


WIDTHS = pytest.mark.parametrize("format", [int8.Int8Weight, int4.Int4Weight], ids=["int8", "int4"])


@WIDTHS
@pytest.mark.parametrize(
    ("rows", "inputs"), [(1, 1), (1, 300), (2, 64), (3, 130), (4, 65), (5, 128), (6, 70), (53, 200)]
)
def test_every_tile(compare, format, rows, inputs):
    projections = [Projection(torch.randn(41, inputs), torch.randn(41)) for _ in range(2)]
    for gate in (None, "silu"):
        layout = Layout(inputs=inputs, outputs=(41, 41), gate=gate, scale=0.5, format=format)
        compare(lambda b, x, layout=layout: b.linear(x, b.matrix(layout, [projections])), torch.randn(rows, inputs))


@WIDTHS
def test_experts(compare, format):
    router = [[Projection(torch.randn(5, 70))]]
    gated = [[Projection(torch.randn(19, 70)) for _ in range(2)] for _ in range(5)]
    down = [[Projection(torch.randn(70, 19))] for _ in range(5)]

    def mixture(b, x):
        logits = b.linear(x, b.matrix(Layout(inputs=70, outputs=(5,), exact=True), router))
        first = b.matrix(Layout(inputs=70, outputs=(19, 19), count=5, gate="silu", format=format), gated)
        second = b.matrix(Layout(inputs=19, outputs=(70,), count=5, format=format), down)
        return b.experts(x, b.route(logits, Routing(chosen=2, normalize=True), None), first, second)

    compare(mixture, torch.randn(11, 70))


@WIDTHS
def test_every_value_at_its_extreme(compare, format):
    signs = torch.cat([torch.ones(1, 1, 64), -torch.ones(1, 1, 64), torch.randn(14, 1, 64).sign()])
    weight = inputs = int8.unrotate(signs, int8.SIGNS, 64)
    if format is int4.Int4Weight:
        scales = torch.tensor([127, -128, -128, 127], dtype=torch.int8).repeat(8).view(16, 1, 2)
        weight = int4.Int4Weight(int8.SIGNS, int4.pack_levels(torch.where(signs > 0, 7, -8)), scales, torch.ones(16))
    layout = Layout(inputs=64, outputs=(16,), format=format)
    compare(lambda b, x: b.linear(x, b.matrix(layout, [[Projection(weight)]])), inputs)
