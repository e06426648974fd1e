"""Every kernel, compiled to machine code as the backend would launch it, with no GPU.

The operators run on the meta device, in real models' shapes. That also fails any that would read a value on the host.
"""

import importlib
import pkgutil
import re
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from treadle.backends import cuda
from treadle.backends.cuda.backend import CudaBackend
from treadle.backends.cuda.batch import Stage, feed
from treadle.backends.cuda.sampling import Sampler
from treadle.backends.interface import Setup
from treadle.backends.operands import Activation, Decay, Heads, LatentHeads, Layout, Norm, Projection, Routing, SlotSpec
from treadle.backends.registry import BACKENDS
from treadle.backends.step import Chunk, Limits, Paged, Recurrent, Step
from treadle.weights.formats import Int4Weight, Int8Weight
from treadle.weights.formats.fp8 import Fp8Weight

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="TRITON_INTERPRET turns the compiler off")

META = torch.device("meta")
LIMITS = Limits(tokens=512, sequences=64, context=4096, blocks={Paged(): 1024, Paged(4096): 1024, Recurrent(): 8})
# What a block may have on sm_86 and sm_89, which is the least of any card that the backend takes.
SHARED_BYTES = 99 * 1024


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch, tmp_path_factory):
    """Turns each launch into a compilation, and gathers the results."""
    kernels, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **keywords):
        kernel = run(function, *arguments, grid=grid, warmup=True, **keywords)
        kernels[kernel.hash] = kernel

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    return kernels


class Layers:
    def __init__(self, dtype, format, tokens):
        self.backend = CudaBackend(Setup(LIMITS, dtype, dtype, META, exe_mode="eager"))
        self.tokens, self.format = tokens, format
        self.batch = Stage(LIMITS, META).packed(Step([Chunk(range(tokens), 0, [range(32)] * 3, [None] * tokens)]))

    def rows(self, width, dtype=None):
        return torch.empty(self.tokens, width, dtype=dtype or self.backend.dtype, device=META)

    def norm(self, width):
        return Norm(torch.empty(width, device=META), 1e-5)

    def matrix(self, inputs, *outputs, bias=False, **settings):
        weights = [torch.empty(rows, inputs, device=META) for rows in outputs]
        projections = [Projection(self.held(weight), weight[:, 0] if bias else None) for weight in weights]
        return self.backend.matrix(
            Layout(inputs=inputs, outputs=outputs, format=self.format, **settings), [projections]
        )

    def held(self, weight):
        format = self.format
        if format in (None, Int8Weight, Int4Weight):
            return weight
        scales = weight[:, :: format.block].contiguous()
        if format is Fp8Weight:
            return format(weight.to(torch.float8_e4m3fn), scales)
        return format(weight.new_empty(*scales.shape, format.stored_bytes, dtype=torch.uint8))

    def gpt_oss(self):
        self.backend.gate_heads(self.rows(4096), self.rows(64, torch.float32), self.norm(64).weight)
        self.backend.activate(self.rows(5760), Activation("swiglu_oai", 7.0, 1.702))

    def embedding(self):
        self.backend.embed(self.batch, self.matrix(4096, 128256))

    def sampling(self, vocabulary):
        sampler = Sampler(self.tokens, META)
        feed(self.batch, sampler.tokens)
        sampler(self.rows(vocabulary), self.tokens)

    def angles(self, dim):
        return self.backend.rope_angles(self.batch, torch.empty(dim // 2, device=META), 1.0)

    def attention(self, heads, normed=False):
        qkv = self.rows((heads.queries + 2 * heads.kv) * heads.dim)
        norms = (self.norm(heads.dim), self.norm(heads.dim)) if normed else None
        cache = self.backend.cache(heads)
        queries = self.backend.write_cache(self.batch, qkv, self.angles(heads.dim), cache, norms)
        self.backend.attend(self.batch, queries, cache, lse=normed)

    def latent_attention(self):
        heads = LatentHeads(16, 512, 64, 0.1, interleaved=True)
        inputs = (self.rows(16 * 192), self.rows(16 * 512), self.rows(576), self.angles(64))
        cache = self.backend.cache(heads)
        self.backend.attend(
            self.batch, self.backend.write_latent_cache(self.batch, *inputs, cache, self.norm(512)), cache
        )

    def delta_net(self):
        backend, inputs, matrices = (
            self.backend,
            *map(self.backend.cache, (SlotSpec((3, 8192)), SlotSpec((32, 128, 128)))),
        )
        qkv, decay = (
            backend.convolve(self.batch, self.rows(8192), torch.empty(4, 8192, device=META), inputs),
            self.norm(32).weight,
        )
        recalled = backend.delta_rule(self.batch, qkv, self.rows(64, torch.float32), Decay(decay, decay), matrices)
        backend.gate(backend.gate(recalled, self.rows(4096), "silu", self.norm(128)), self.rows(4096), "sigmoid")

    def feed_forward(self, gate="silu", bias=False):
        x = self.backend.rms_norm(self.rows(4096), self.norm(4096))
        gated = self.backend.linear(x, self.matrix(4096, 14336, 14336, gate=gate, bias=bias))
        self.backend.linear(gated, self.matrix(14336, 4096, bias=bias), x)

    def mixture(self, count, routing, biased):
        bias = torch.empty(count, device=META) if biased else None
        choices = self.backend.route(self.rows(count, torch.float32), routing, bias)
        gated, down = self.matrix(7168, 2048, 2048, count=count, gate="silu"), self.matrix(2048, 7168, count=count)
        self.backend.experts(self.rows(7168), choices, gated, down, self.rows(7168))


DEEPSEEK = Routing(chosen=8, sigmoid=True, groups=8, kept_groups=4, normalize=True, scale=2.5)


def launched_kernels():
    modules = (importlib.import_module(f"{cuda.__name__}.{each.name}") for each in pkgutil.iter_modules(cuda.__path__))
    return {
        name
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction) and "tl.program_id" in value.src
    }


def check(kernels):
    for kernel in kernels.values():
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
        # The first would lose float32's last 13 bits, and the others the angle of a late position.
        assert not re.search(r"\.tf32|(sin|cos)\.approx", kernel.asm["ptx"]), kernel.name


def test_every_kernel_compiles(compiled):
    decode, prefill = Layers(torch.bfloat16, None, tokens=1), Layers(torch.bfloat16, None, tokens=512)
    decode.attention(Heads(32, 8, 128, 0.1))
    prefill.attention(Heads(32, 8, 128, 0.1))
    decode.latent_attention()
    prefill.feed_forward()
    decode.gpt_oss()
    decode.delta_net()
    decode.sampling(128256)
    Layers(torch.bfloat16, Fp8Weight, tokens=64).mixture(256, DEEPSEEK, biased=True)
    (four_bits := Layers(torch.bfloat16, Int4Weight, tokens=1)).feed_forward()
    four_bits.embedding()
    check(compiled)
    assert {kernel.name for kernel in compiled.values()} == launched_kernels()
    assert all(
        "mma" in kernel.asm["ptx"] for kernel in compiled.values() if kernel.name in ("_attend", "matrix_product")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tokens"), [(torch.bfloat16, 512), (torch.float16, 1), (torch.float32, 1)], ids=str)
def test_every_option_compiles(compiled, dtype, tokens):
    plain, quantized = Layers(dtype, None, tokens), Layers(dtype, Int8Weight, tokens)
    plain.attention(Heads(32, 8, 64, 0.1, window=4096), normed=True)
    plain.attention(Heads(48, 8, 256, 0.1, soft_cap=30.0))
    plain.latent_attention()
    plain.sampling({torch.bfloat16: 262144, torch.float16: 50257, torch.float32: 1}[dtype])
    plain.mixture(8, Routing(chosen=2, normalize=True), biased=False)
    for layers in (plain, quantized):
        layers.feed_forward("gelu", bias=True)
    check(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("format", [*BACKENDS["cuda"].formats, *BACKENDS["cuda"].kept], ids=lambda each: each.name)
def test_every_format_compiles(compiled, format):
    for tokens in (1, 16, 64, 512):
        layers = Layers(torch.bfloat16, format, tokens)
        layers.backend.linear(layers.rows(4096), layers.matrix(4096, 14336, 14336, gate="silu"))
    layers.embedding()
    check(compiled)
