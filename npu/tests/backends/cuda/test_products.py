"""The products with quantised weights, against float64 arithmetic on the numbers that those weights hold."""

import pytest
import safetensors.torch
import torch

from npu.tests import tiny
from npu.tests.backends.conformance.targets import Target, interpreted, row_errors
from npu.tests.weights import packed_model
from treadle import LLM
from treadle.backends.cuda import matmul
from treadle.backends.cuda.backend import CudaBackend
from treadle.backends.operands import Choices, Layout, Projection
from treadle.weights.formats import Int4Weight, Int8Weight, mxfp4
from treadle.weights.formats.blocks import AFFINE_FORMATS
from treadle.weights.formats.fp8 import Fp8Weight

FORMATS = {each.name: each for each in (Int8Weight, Int4Weight, Fp8Weight, mxfp4.FORMAT, *AFFINE_FORMATS)}
FLOATS = {"backend": "reference", "device": "cpu", "dtype": "float32", "quant": "none"}
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
on_each_target = pytest.mark.parametrize(
    "target",
    [
        pytest.param(Target("cuda", "cpu", "float32", "eager"), marks=interpreted, id="cpu"),
        pytest.param(Target("cuda", "cuda", "bfloat16", "replay"), marks=pytest.mark.gpu, id="bfloat16"),
        pytest.param(Target("cuda", "cuda", "float32", "eager"), marks=pytest.mark.gpu, id="float32"),
    ],
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_weight(format, rows, width):
    """Every code occurs, FP8's subnormal ones too."""
    if format in (Int8Weight, Int4Weight):
        return format.quantize(torch.randn(rows, width) / width**0.5)
    groups = rows, -(-width // format.block)
    if format is Fp8Weight:
        codes = torch.randint(127, (rows, width), dtype=torch.uint8) + 128 * torch.randint(2, (rows, width)).byte()
        return Fp8Weight(codes.view(torch.float8_e4m3fn), torch.rand(groups) / 1000)
    if format is mxfp4.FORMAT:
        return mxfp4.as_blocks(torch.randint(256, (rows, width // 2)).byte(), torch.randint(119, 123, groups).byte())
    levels, zeros = torch.randint(1 << format.bits, (rows, width)).byte(), torch.randint(1 << format.bits, groups)
    return format.of(levels, (torch.rand(groups) / (5 << format.bits)).half(), zeros)


def made(backend, format, width, outputs, count=1, **settings):
    """The matrix, and its numbers as `[count, outputs, width]`."""
    stack = [[random_weight(format, rows, width) for rows in outputs] for _ in range(count)]
    layout = Layout(inputs=width, outputs=outputs, count=count, format=format, **settings)
    exact = torch.stack([torch.cat([each.restored(width) for each in parts]) for parts in stack]).double()
    return backend.matrix(layout, [[*map(Projection, parts)] for parts in stack]), exact


def width_for(format):
    """More than a program takes at once, with a partial last group where the format allows one."""
    return 2100 if format in (Int8Weight, Int4Weight, Fp8Weight) else 2176


def gated(y):
    gates, values = y.chunk(2, dim=-1)
    return torch.nn.functional.silu(gates) * values


def check(target, actual, expected):
    assert row_errors(actual.cpu().double(), expected).max() < target.tolerance()


@on_each_target
@every_format
@pytest.mark.parametrize("rows", [1, 19])
def test_a_dense_product(target, format, rows):
    backend, width = target.make(), width_for(format) if rows == 1 else width_for(format) - 1920
    matrix, exact = made(backend, format, width, (5, 5) if rows == 1 else (21, 21), gate="silu")
    x, residual = (torch.randn(rows, each).to(backend.dtype) for each in (width, matrix.layout.width))
    expected = gated(x.double() @ exact[0].T) + residual
    check(target, backend.linear(x.to(target.device), matrix, residual.to(target.device)), expected)


@on_each_target
@every_format
@pytest.mark.parametrize("tokens", [1, 9])
def test_experts(target, format, tokens):
    backend, count = target.make(), 3
    up, exact_up = made(backend, format, 128, (128, 128), count, gate="silu")
    down, exact_down = made(backend, format, 128, (24,), count)
    x, weights = torch.randn(tokens, 128).to(backend.dtype), torch.rand(tokens, 2)
    experts = torch.rand(tokens, count).topk(2).indices
    inner = gated(torch.einsum("ti,tcoi->tco", x.double(), exact_up[experts]))
    expected = torch.einsum("tci,tcoi,tc->to", inner, exact_down[experts], weights.double())
    choices = Choices(weights.to(target.device), experts.int().to(target.device))
    check(target, backend.experts(x.to(target.device), choices, up, down), expected)


@on_each_target
@every_format
def test_an_embedding(target, format):
    backend, ids = target.make(), torch.tensor([6, 0, 6, 3])
    table, exact = made(backend, format, width_for(format), (7,))
    check(target, matmul.look_up(ids.int().to(target.device), table, backend.dtype), exact[0, ids])


@on_each_target
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_shows_though_it_is_rounded_to_integers(target, fault):
    backend, x = target.make(), torch.randn(1, 128, device=target.device)
    x[0, 70] = fault
    assert not backend.linear(x, made(backend, AFFINE_FORMATS[0], 128, (4,))[0]).isfinite().any()


@pytest.fixture
def formats_used(monkeypatch):
    names, pack = set(), CudaBackend.matrix

    def matrix(backend, layout, stack):
        names.add(layout.format and layout.format.name)
        return pack(backend, layout, stack)

    monkeypatch.setattr(CudaBackend, "matrix", matrix)
    return names


def compare(target, folder, floats):
    """One token, and then several, since they take different kernels."""
    llm, oracle = LLM(folder, max_context=64, **vars(target)), LLM(floats, **FLOATS)
    for prompt in ([5], tiny.tokens(3)):
        assert row_errors(llm.logits(prompt), oracle.logits(prompt)).max() < 2 * target.tolerance()


@pytest.mark.slow
@on_each_target
@pytest.mark.parametrize("case", ["gptq", "gptq_desc_act", "awq"])
def test_gptq_and_awq_keep_their_four_bits(tmp_path, formats_used, target, case):
    compare(target, packed_model.write(tmp_path, case), tmp_path / "floats")
    assert any(name.startswith("W4_") for name in formats_used - {None})


@pytest.mark.slow
@on_each_target
def test_fp8_blocks_stay_fp8(tmp_path, formats_used, target):
    sizes, stored = {"hidden_size": 160, "intermediate_size": 136, "num_hidden_layers": 1}, {}

    def round_off(tensors):
        stored.update(tensors)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, width = tensors[name].shape
            scales = (1 + torch.rand(-(-rows // 128), -(-width // 128))) / 512
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :width]
            values = (tensors[name] / spread).to(torch.float8_e4m3fn)
            stored.update({name: values, f"{name}_scale_inv": scales})
            tensors[name] = values.float() * spread

    floats = tiny.write_model(tmp_path / "floats", edit=round_off, **sizes)
    tiny.write_model(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}, **sizes)
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    compare(target, tmp_path, floats)
    assert formats_used == {"FP8", None}


@on_each_target
@pytest.mark.parametrize("quant", ["none", "int8", "int4"])
def test_a_tied_embedding_is_held_once(tmp_path, monkeypatch, target, quant):
    sizes, pack = [], CudaBackend.matrix
    monkeypatch.delattr("treadle.backends.interface.Backend.table")
    monkeypatch.setattr(CudaBackend, "matrix", lambda *each: sizes.append(each[1].outputs) or pack(*each))
    LLM(tiny.write_model(tmp_path, "qwen3"), quant=quant, max_context=64, **vars(target))
    assert sizes.count((tiny.VOCABULARY,)) == 1
