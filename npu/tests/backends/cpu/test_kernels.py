"""The cpu backend's operators against the reference backend's, on every instruction set that this processor has."""

import random
from typing import NamedTuple

import pytest
import torch

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.library import Kernels, supported_instruction_sets
from treadle.backends.cpu.packing import KERNELS
from treadle.backends.interface import Setup
from treadle.backends.operands import Decay, Heads, LatentHeads, Layout, Norm, Projection, Routing, SlotSpec
from treadle.backends.reference import ReferenceBackend
from treadle.backends.step import PAGE_SIZE, Chunk, Limits, Paged, Recurrent, Step, pages_for
from treadle.weights.formats import int4, int8


class Formats(NamedTuple):
    matrices: type | None
    cache: torch.dtype


FLOAT, INT8, INT4 = (
    Formats(None, torch.float32),
    Formats(int8.Int8Weight, torch.int16),
    Formats(int4.Int4Weight, torch.int16),
)
INT8_CACHE = Formats(None, torch.int8)
STATES = [*map(Paged, (0, 1, 37, 130, 256, 257)), Recurrent()]


@pytest.fixture(autouse=True, params=supported_instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("TREADLE_KERNELS", request.param)
    torch.manual_seed(0)
    torch.set_num_threads(1)


def rows_step(count):
    return Step([Chunk(range(count), 0, [[0]] * len(STATES), [None] * count)])


def run(backend, build, inputs, steps):
    """Feeds `inputs`, by token id, to the operators that `build` sets up."""
    operators = build(backend)
    run_step = backend.prepare(lambda batch: operators(batch, backend.embed(batch, inputs)))
    return torch.cat([torch.from_numpy(run_step(step).logits).clone() for step in steps])


def on_both(formats, build, inputs, steps=None, threads=3):
    steps = steps or [rows_step(len(inputs))]
    tokens = max(len(step.token_ids) for step in steps)
    pages = max(max(step.table(0)[1]) for step in steps) + 1
    setup = Setup(Limits(tokens, 4, 1024, dict.fromkeys(STATES, pages)), cache_dtype=formats.cache, threads=threads)
    backends = CpuBackend(setup), ReferenceBackend(Setup(setup.limits))
    for backend in backends:
        backend.format = formats.matrices
    return [run(backend, build, inputs, steps) for backend in backends]


def matrix(backend, *projections, **layout):
    outputs = tuple(len(projection.weight) for projection in projections)
    return backend.matrix(
        Layout(
            inputs=projections[0].weight.shape[1],
            outputs=outputs,
            format=None if "exact" in layout else backend.format,
            **layout,
        ),
        [projections],
    )


@pytest.mark.parametrize("width", [1, 7, 8, 70])
@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e15])
def test_rms_norm(width, size):
    weight = torch.randn(width)
    ours, reference = on_both(
        FLOAT, lambda b: lambda _, x: b.rms_norm(x, Norm(weight, 1e-5)), torch.randn(3, width) * size
    )
    torch.testing.assert_close(ours, reference)


@pytest.mark.parametrize("formats", [FLOAT, INT8, INT4], ids=["float", "int8", "int4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (2, 63, 9), (3, 64, 32), (4, 65, 33), (5, 130, 17), (151, 200, 47)]
)
def test_linear(formats, dtype, rows, inputs, outputs):
    def projection(outputs, inputs):
        return Projection((torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs).to(dtype))

    first, second, square = projection(outputs, inputs), projection(outputs, inputs), projection(inputs, inputs)

    ones = Norm(torch.ones(inputs), 1e-5)
    for build in (
        lambda b: lambda _, x: b.linear(x, matrix(b, first, second, square, scale=0.5)),
        lambda b: lambda _, x: b.linear(x, matrix(b, first, second, gate="silu")),
        lambda b: lambda _, x: b.linear(b.rms_norm(x, ones), matrix(b, Projection(square.weight)), residual=x),
        lambda b: lambda _, x: b.rms_norm(b.linear(x, matrix(b, square, exact=True)), ones, residual=x),
    ):
        ours, reference = on_both(formats, build, torch.randn(rows, inputs))
        # In int8, a value half way between two steps may round either way.
        torch.testing.assert_close(ours, reference, atol=0.03 if formats.matrices else 2e-5, rtol=1e-5)
        assert (ours - reference).abs().median() < 1e-5


def extreme_groups():
    """Rows that the rotation turns into the patterns likeliest to saturate or overflow."""
    index = torch.arange(int8.GROUP)
    patterns = [
        index >= 0,
        index % 4 < 2,
        index % 2 == 0,
        index < 2,
        index < 16,
        index == 5,
        (index < 8) & (index % 4 < 2),
    ]
    rotated = torch.stack(
        [pattern.float() for pattern in patterns] + [1.0 - index % 2 * 2, *torch.randn(20, 64).sign()]
    )
    return torch.cat([rotated, -rotated]) @ int8.rotation(int8.SIGNS).T


@pytest.mark.parametrize("size", [1e-14, 1, 1e14])
def test_int8_products_are_exact_at_the_extremes(size):
    x = (extreme_groups() * size).repeat(1, 2)
    rows, count, kernels = len(x), torch.tensor([len(x)], dtype=torch.int32), Kernels(1)
    inputs = torch.zeros(rows, 2, ops.INPUT_GROUP_BYTES, dtype=torch.uint8)
    weights = torch.zeros(4, 2, ops.WEIGHT_GROUP_BYTES, dtype=torch.uint8)
    out = torch.zeros(rows, rows)
    kernels.run(
        ops.quantize_and_pack(x, int8.SIGNS, 0, False, weights),
        ops.quantize(count, x, None, 0.0, None, int8.SIGNS, False, inputs),
        ops.linear_int8(count, inputs, weights[None], None, 1.0, ops.Epilogue.STORE, None, None, out),
    )
    # The same bytes, multiplied in float64.
    input_values = inputs[..., :64].view(torch.int8).double() * inputs[..., 64:68].view(torch.float32)
    weight_bytes = weights[..., :1024].unflatten(-1, (16, 16, 4)).permute(0, 3, 1, 2, 4).flatten(3).double() - 128
    weight_values = (weight_bytes * weights[..., 1024:].view(torch.bfloat16).transpose(1, 2)[..., None]).flatten(0, 1)
    exact = input_values.flatten(1) @ weight_values[:rows].flatten(1).T
    torch.testing.assert_close(out.double() / size**2, exact / size**2, atol=1e-4, rtol=1e-6)
    torch.testing.assert_close(out / size**2, (x / size) @ (x / size).T, atol=1.5, rtol=0.02)


@pytest.mark.parametrize("size", [1e-14, 1, 1e14])
@pytest.mark.parametrize("rows", [1, 3, 56])
def test_int4_products_are_exact_at_the_extremes(size, rows):
    """Each input meets levels that all pull one way with it, times the largest scales."""
    x = (extreme_groups() * size).repeat(1, 2)
    levels = torch.where(int8.rotate(x, int8.SIGNS) > 0, 7, -8)
    scales = torch.tensor([127, -128, 127, 127, -128, -128, 1, -1], dtype=torch.int8).repeat(28).view(56, 2, 2)
    weight = int4.Int4Weight(int8.SIGNS, int4.pack_levels(levels), scales, torch.full((56,), 0.001))
    layout = Layout(inputs=128, outputs=(56,), format=int4.Int4Weight)
    ours, _ = on_both(INT4, lambda b: lambda _, x: b.linear(x, b.matrix(layout, [[Projection(weight)]])), x[:rows])
    # The inputs' bytes, multiplied in float64.
    inputs = torch.zeros(rows, 2, ops.INPUT_GROUP_BYTES, dtype=torch.uint8)
    count = torch.tensor([rows], dtype=torch.int32)
    Kernels(1).run(ops.quantize(count, x[:rows], None, 0.0, None, int8.SIGNS, False, inputs))
    input_values = inputs[..., :64].view(torch.int8).double() * inputs[..., 64:68].view(torch.float32)
    weight_values = levels * scales[..., torch.arange(64) // 2 % 2].double() * weight.units[0]
    exact = input_values.flatten(1) @ weight_values.flatten(1).T
    torch.testing.assert_close(ours.double() / size, exact / size, atol=2e-5, rtol=1e-6)


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e20])
@pytest.mark.parametrize("width", [1, 64, 200])
def test_int4_rounding_with_no_data_is_as_torch_defines_it(size, width):
    weights = torch.randn(3, 19, width) * size
    weights[0, :, 64:128] /= 1000  # A group too small for the row's unit.
    ours, reference = KERNELS[int4.Int4Weight].quantize_weights(Kernels(2), weights), int4.Int4Weight.quantize(weights)
    torch.testing.assert_close(ours.units, reference.units, atol=0, rtol=1e-5)
    assert (ours.scales != reference.scales).float().mean() < 0.01
    assert (ours.values != reference.values).float().mean() < 0.01
    assert (ours.restored(width) - weights).double().norm() <= 0.1 * weights.double().norm()


def test_a_weight_that_is_not_finite_spoils_its_own_int4_output_only():
    weight = torch.randn(3, 130)
    weight[0, 129], weight[2, 0] = torch.nan, torch.inf
    ours, _ = on_both(INT4, lambda b: lambda _, x: b.linear(x, matrix(b, Projection(weight))), torch.randn(1, 130))
    assert ours.isfinite().tolist() == [[False, True, False]]


@pytest.mark.parametrize("rows", [1, 8, 21])
def test_fit_int4_rounds_each_column_to_its_aim(rows):
    weights, carried, feedback = torch.randn(32, rows), torch.randn(32, rows) / 10, torch.randn(32, 32) / 10
    importance, units = torch.rand(32) + 0.5, torch.full((rows,), 0.005)
    levels, scales = torch.zeros(32, rows, dtype=torch.int8), torch.zeros(rows, dtype=torch.int8)
    errors = torch.zeros(32, rows)
    Kernels(2).run(ops.fit_int4(weights, carried, feedback, importance, units, levels, scales, errors))
    steps = scales * units
    torch.testing.assert_close(errors, weights - levels * steps)
    aims = (weights + carried + feedback.tril(-1) @ errors) / steps
    assert (aims.clamp(-8, 7) - levels).abs().max() <= 0.5001
    assert ((aims - levels) * steps).std() < 0.1


@pytest.mark.parametrize("width", [1, 64, 77, 200])
def test_an_int8_embedding(width):
    table, limits = torch.randn(37, width), Limits(37, 1, 64, {})
    backend = CpuBackend(Setup(limits, threads=2))
    quantised = backend.matrix(Layout(inputs=width, outputs=(37,), format=int8.Int8Weight), [[Projection(table)]])
    rows = torch.from_numpy(backend.prepare(lambda batch: backend.embed(batch, quantised, 3.0))(rows_step(37)).logits)
    assert (rows / 3 - table).norm() < 0.01 * table.norm()


@pytest.mark.parametrize("formats", [FLOAT, INT8, INT4], ids=["float", "int8", "int4"])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(formats, fault):
    x, weight = torch.randn(3, 70), Projection(torch.randn(5, 70))
    x[0], x[1, 66] = 0, fault
    ours, _ = on_both(formats, lambda b: lambda _, x: b.linear(x, matrix(b, weight)), x)
    assert ours.isfinite().all(1).tolist() == [True, False, True]
    assert not ours[0].any()


@pytest.mark.parametrize("kind", ["silu", "gelu"])
def test_gates_over_their_whole_range(kind):
    x = torch.cat([torch.linspace(-100, 100, 801), torch.tensor([-1e20, 1e30])])[:, None]
    gate, up = Projection(torch.ones(1, 1), torch.zeros(1)), Projection(torch.zeros(1, 1), torch.ones(1))
    ours, _ = on_both(FLOAT, lambda b: lambda _, x: b.linear(x, matrix(b, gate, up, gate=kind)), x)
    silu, gelu = torch.nn.functional.silu(x.double()), torch.nn.functional.gelu(x.double(), approximate="tanh")
    torch.testing.assert_close(ours, (silu if kind == "silu" else gelu).float(), atol=3e-8, rtol=1e-6)


def test_linear_heads():
    stack = [[Projection(torch.randn(37, 5))] for _ in range(3)]
    layout = Layout(inputs=5, outputs=(37,), count=3, exact=True)
    results = on_both(INT8, lambda b: lambda _, x: b.linear_heads(x, b.matrix(layout, stack)), torch.randn(11, 3 * 7))
    torch.testing.assert_close(*results)


def mixture(routing, count=12, width=21, inner=19):
    gated = [
        [Projection(torch.randn(inner, width) / 5, torch.randn(inner) / 5) for _ in range(2)] for _ in range(count)
    ]
    down = [[Projection(torch.randn(width, inner) / 5, torch.randn(width))] for _ in range(count)]
    router, bias = Projection(torch.randn(count, width) / 3), torch.randn(count) / 5 if routing.sigmoid else None

    def build(b):
        first = b.matrix(Layout(inputs=width, outputs=(inner, inner), count=count, gate="silu", format=b.format), gated)
        second = b.matrix(Layout(inputs=inner, outputs=(width,), count=count, format=b.format), down)
        return lambda _, x: b.experts(
            x,
            b.route(b.linear(x, matrix(b, router, exact=True)), routing, bias),
            first,
            second,
            x if bias is None else None,
        )

    return build


@pytest.mark.parametrize("formats", [FLOAT, INT8, INT4], ids=["float", "int8", "int4"])
@pytest.mark.parametrize("rows", [1, 230])
@pytest.mark.parametrize(
    "routing",
    [
        Routing(chosen=2, normalize=False),
        Routing(chosen=12, normalize=True, scale=0.2),
        Routing(chosen=5, sigmoid=True, groups=4, kept_groups=2, normalize=True, scale=2.5),
    ],
    ids=["softmax", "all", "grouped"],
)
def test_experts(formats, rows, routing):
    ours, reference = on_both(formats, mixture(routing), torch.randn(rows, 21))
    torch.testing.assert_close(ours, reference, atol=0.03 if formats.matrices else 2e-5, rtol=1e-5)
    assert (ours - reference).abs().median() < 1e-5


def test_a_nan_token_is_routed_somewhere_and_harms_no_other():
    x = torch.randn(3, 21)
    x[1] = torch.nan
    ours, _ = on_both(FLOAT, mixture(Routing(chosen=3, sigmoid=True, groups=3, kept_groups=1, normalize=True)), x)
    assert ours.isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("formats", [INT8, INT4], ids=["int8", "int4"])
@pytest.mark.parametrize("outputs", [1024, 1050])
def test_a_lone_row_of_a_wide_matrix_has_the_bits_that_it_has_in_company(formats, outputs):
    first, second = (Projection(torch.randn(outputs, 200), torch.randn(outputs)) for _ in range(2))
    inputs = torch.randn(9, 200)
    for build in (
        lambda b: lambda _, x: b.linear(x, matrix(b, first)),
        lambda b: lambda _, x: b.linear(x, matrix(b, first, second, gate="silu")),
        mixture(Routing(chosen=3, normalize=True), count=4, width=200, inner=outputs),
    ):
        together = on_both(formats, build, inputs)[0]
        for rows in (1, 4):  # As many tokens as experts are not one for each expert.
            assert torch.equal(on_both(formats, build, inputs, [rows_step(rows)])[0], together[:rows])


def paged_steps(lengths, chunks):
    """Each step runs the next chunk of every sequence. Their pages are shuffled."""
    pages = list(range(sum(map(pages_for, lengths))))
    random.Random(0).shuffle(pages)
    steps, done = [], 0
    for chunk in chunks:
        step, first_page = [], 0
        for sequence, length in enumerate(lengths):
            ids = [sum(lengths[:sequence]) + position for position in range(done, min(length, done + chunk))]
            own, slots = (
                pages[first_page : first_page + pages_for(length)],
                [sequence if done else -1, *[-1] * (len(ids) - 1), sequence],
            )
            step += [Chunk(ids, done, [*[own] * (len(STATES) - 1), slots], [None] * len(ids))] if ids else []
            first_page += pages_for(length)
        steps.append(Step(step))
        done += chunk
    return steps


def attention(heads, norms=None, magnitude=1.1, frequencies=None):
    frequencies = 1000 ** -torch.linspace(0, 1, heads.dim // 2) if frequencies is None else frequencies

    def build(b):
        cache = b.cache(heads)
        for tensor in cache.tensors:
            tensor.view(torch.uint8).fill_(255)
        return lambda batch, qkv: b.attend(
            batch, b.write_cache(batch, qkv, b.rope_angles(batch, frequencies, magnitude), cache, norms), cache
        )[0]

    return build


@pytest.mark.parametrize("formats", [FLOAT, INT8], ids=["float32", "int16"])
@pytest.mark.parametrize(
    ("queries", "kv", "dim"), [(1, 1, 2), (9, 3, 64), (4, 2, 20), (7, 1, 38), (2, 2, 128), (26, 2, 7)]
)
def test_attention(formats, queries, kv, dim):
    lengths = [262, PAGE_SIZE + 1, 257]
    qkv = torch.randn(sum(lengths), (queries + 2 * kv) * dim)
    steps = paged_steps(lengths, [1, 15, 111, 1, 127, 1, 1, 2, 3])
    ours, reference = on_both(formats, attention(Heads(queries, kv, dim, dim**-0.5)), qkv, steps)
    torch.testing.assert_close(ours, reference, atol=2e-5 if formats is FLOAT else 2e-3, rtol=0)


@pytest.mark.parametrize(("window", "soft_cap"), [(1, 0), (37, 2.5), (256, 0), (257, 30)])
def test_attention_with_a_window_a_cap_and_head_norms(window, soft_cap):
    norms = Norm(torch.randn(12), 1e-5), Norm(torch.randn(12), 1e-5)
    build = attention(Heads(2, 1, 12, 0.7, window, soft_cap), norms)
    results = on_both(FLOAT, build, torch.randn(640, 48), paged_steps([540, 100], [258, 1, 1, 260, 1, 2, 1]))
    torch.testing.assert_close(*results, atol=5e-5, rtol=0)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("formats", [FLOAT, INT8], ids=["float32", "int16"])
def test_latent_attention(formats, interleaved):
    heads, norm = LatentHeads(5, rank=21, rotary_dim=6, scale=0.2, interleaved=interleaved), Norm(torch.randn(21), 1e-6)
    projections = [Projection(torch.randn(width, 9) / 3) for width in (5 * 11, 5 * 21, 27)]

    def build(b):
        cache, matrices = b.cache(heads), [matrix(b, projection, exact=True) for projection in projections]
        for tensor in cache.tensors:
            tensor.view(torch.uint8).fill_(255)  # NaN, as an earlier request might have left it.

        def attend(batch, x):
            inputs = [b.linear(x, each) for each in matrices]
            angles = b.rope_angles(batch, torch.tensor([1, 0.1, 0.01]), 1)
            return b.attend(batch, b.write_latent_cache(batch, *inputs, angles, cache, norm), cache)[0]

        return attend

    results = on_both(formats, build, torch.randn(300, 9), paged_steps([280, 20], [3, 260, 1, 1, 15]))
    torch.testing.assert_close(*results, atol=2e-5 if formats is FLOAT else 3e-3, rtol=0)


@pytest.mark.parametrize("size", [0, 1e-12, 1e12])
@pytest.mark.parametrize("dim", [32, 512])
def test_an_int16_cache_holds_any_size_and_no_sum_overflows(size, dim):
    """All the weight of a key, a query or a value lies on one dimension, or evenly on all."""
    for pattern in torch.ones(dim), torch.eye(dim)[-1]:
        qkv = torch.cat([pattern / dim**0.5, pattern, pattern * size]) * torch.ones(270, 1)
        qkv[::3, dim:] *= -1
        build = attention(Heads(1, 1, dim, 1.0), magnitude=1, frequencies=torch.zeros(1))
        ours, reference = on_both(INT8, build, qkv, paged_steps([270], [270]))
        torch.testing.assert_close(ours, reference, atol=size * 4e-3 + 1e-18, rtol=0)


def test_an_int8_cache_is_not_spoilt_by_a_loud_dimension_of_the_keys():
    qkv = torch.randn(300, 3 * 64)
    qkv[:, 64 + 5] += 60
    build = attention(Heads(1, 1, 64, 1 / 8), frequencies=torch.zeros(1))
    ours, reference = on_both(INT8_CACHE, build, qkv, paged_steps([300], [300]))
    assert (ours - reference).norm() < 0.04 * reference.norm()


@pytest.mark.parametrize("formats", [FLOAT, INT8, INT8_CACHE], ids=["float32", "int16", "int8"])
@pytest.mark.parametrize("place", [0, 1, 2], ids=["query", "key", "value"])
def test_attention_passes_nan_on_to_its_own_sequence_only(formats, place):
    qkv = torch.randn(6, 3 * 8)
    qkv[2, 8 * place] = torch.nan
    ours, _ = on_both(formats, attention(Heads(1, 1, 8, 1.0)), qkv, paged_steps([3, 3], [1, 1, 1]))
    assert ours.isfinite().all(1).tolist() == [True] * 4 + [False, True]


def test_attention_with_huge_scores():
    qkv = torch.randn(200, 3 * 8) * torch.tensor([1e8, 1e8, 1]).repeat_interleave(8)
    torch.testing.assert_close(*on_both(FLOAT, attention(Heads(1, 1, 8, 1.0)), qkv, paged_steps([200], [200])))


@pytest.mark.parametrize("formats", [FLOAT, INT8, INT8_CACHE], ids=["float32", "int16", "int8"])
@pytest.mark.parametrize(("threads", "window"), [(1, 0), (2, 130), (7, 0)])
def test_attention_gives_the_same_bits_however_it_is_divided(formats, threads, window):
    qkv, build = torch.randn(540, 5 * 24), attention(Heads(3, 1, 24, 0.2, window))
    whole, _ = on_both(formats, build, qkv, paged_steps([540], [540]), threads=1)
    chunks = [1] * 18 + [237, 2, 253, 1, 3, 2] + [1] * 24
    assert torch.equal(on_both(formats, build, qkv, paged_steps([540], chunks), threads)[0], whole)


@pytest.mark.parametrize(
    ("key_heads", "shape", "taps"), [(1, (1, 1, 1), 2), (2, (4, 35, 11), 4), (1, (3, 128, 128), 16)]
)
def test_a_recurrence_is_right_and_has_the_same_bits_however_it_is_divided(key_heads, shape, taps):
    heads, value_dim, key_dim = shape
    width = 2 * key_heads * key_dim + heads * value_dim
    weight, to_gates = torch.randn(taps, width) / taps**0.5, Projection(8 * torch.randn(2 * heads, width) / width**0.5)
    decay, norm = Decay(-torch.rand(heads) / 10, torch.randn(heads)), Norm(torch.randn(value_dim), 0.01)

    def build(b):
        inputs, matrices, gates = b.cache(SlotSpec((taps - 1, width))), b.cache(SlotSpec(shape)), matrix(b, to_gates)

        def run(batch, x):
            y = b.delta_rule(batch, b.convolve(batch, x, weight, inputs), b.linear(x, gates), decay, matrices)
            return b.soft_cap(b.gate(y, y, "silu", norm), 3.0)

        return run

    x = torch.randn(60, width)
    whole, reference = on_both(FLOAT, build, x, paged_steps([60], [60]), threads=1)
    torch.testing.assert_close(whole, reference, atol=2e-5, rtol=0)
    assert torch.equal(on_both(FLOAT, build, x, paged_steps([60], [1, 1, 2, 17, 1, 38]))[0], whole)


def test_read_memory_reads_every_byte():
    data, sums = torch.randint(-99, 99, (3, 65536), dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    Kernels(2).run(ops.read_memory(data, sums))
    assert sums.tolist() == data.sum(1).tolist()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(2, 4, dtype=torch.float64), "x must be a contiguous CPU tensor of torch.float32"),
        (torch.zeros(4, 2).T, "contiguous"),
        (torch.zeros(2, 5), r"weight is \[4\]"),
        (torch.zeros(2, 4, 1), r"x is \[2, 4, 1\]"),
    ],
)
def test_bindings_refuse_a_tensor_that_does_not_fit(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.rms_norm(torch.ones(1, dtype=torch.int32), x, torch.zeros(4), 0.1, False, torch.zeros(2, 4))


def test_bindings_check_requirements():
    with pytest.raises(ValueError, match="pack_float requires"):
        ops.pack_float(torch.zeros(17, 4), 0, False, torch.zeros(1, 4, ops.PANEL))
