"""Single operators at the edges of the documented limits, and the test double's own checks."""

import dataclasses
import gc
import inspect
import sys

import pytest
import torch

from npu.tests.backends.ascend import double as double_module
from npu.tests.backends.ascend import double_operators, models, wheel
from treadle.backends.ascend import backend as backend_module
from treadle.backends.ascend import device, matrices, operator_limits
from treadle.backends.ascend.backend import AscendBackend
from treadle.backends.interface import Setup
from treadle.backends.operands import Choices, Heads, LatentHeads, Layout, Norm, Projection, Routing
from treadle.backends.reference import ReferenceBackend
from treadle.backends.step import Paged
from treadle.weights.formats import Int8Weight
from treadle_common.errors import UserError

REFERENCE = ReferenceBackend(Setup(models.LIMITS))


def ascend(dtype=torch.float16, **switches):
    torch.manual_seed(0)
    return AscendBackend(Setup(models.LIMITS, dtype, dtype, exe_mode="eager", switches=switches))


def int8(layout):
    return layout if layout.exact else dataclasses.replace(layout, format=Int8Weight)


def stack(layout, bias=False):
    def projection(outputs):
        weight = torch.randn(outputs, layout.inputs) / layout.inputs**0.5
        return Projection(weight, torch.randn(outputs) if bias else None)

    return [[projection(outputs) for outputs in layout.outputs] for _ in range(layout.count)]


def assert_near(actual, expected, tolerance=0.03):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("switches", [{}, {"mm_quant_mode": "A8W8", "enable_weight_nz": True}])
@pytest.mark.parametrize(("inputs", "outputs", "calls"), [(8, 65535, 1), (8, 65536, 2), (65536, 8, 0)])
def test_int8_matrices_past_the_limits_are_cut_or_left_to_the_reference(double, switches, inputs, outputs, calls):
    backend, layout = ascend(**switches), Layout(inputs=inputs, outputs=(outputs,), scale=0.5)
    weights, x = stack(layout, bias=True), torch.randn(3, inputs).half()
    expected = REFERENCE.linear(x, REFERENCE.matrix(layout, weights))
    assert_near(backend.linear(x, backend.matrix(int8(layout), weights)), expected)
    assert double.calls["npu_weight_quant_batchmatmul"] + double.calls["npu_quant_matmul"] == calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_converted_checkpoint_and_a_row_of_zeros(double, dtype):
    backend, layout = ascend(dtype=dtype), Layout(inputs=70, outputs=(9,))
    weight, x = torch.randn(9, 70).index_fill(0, torch.tensor(4), 0), torch.randn(3, 70).to(dtype)
    assert_near(
        backend.linear(x, backend.matrix(int8(layout), [[Projection(Int8Weight.quantize(weight))]])),
        x.float() @ weight.T,
    )


@pytest.mark.parametrize(
    ("count", "chosen", "bias", "is_fused"),
    [(4, 1, False, True), (1, 1, False, False), (1025, 2, False, False), (4, 2, True, False)],
)
def test_experts(double, count, chosen, bias, is_fused):
    backend = ascend()
    layouts = Layout(inputs=8, outputs=(6, 6), count=count, gate="silu"), Layout(inputs=6, outputs=(8,), count=count)
    weights, x = [stack(layout, bias) for layout in layouts], torch.randn(5, 8).half()
    choices = Choices(torch.rand(5, chosen), torch.rand(5, count).topk(chosen).indices.int())
    actual, expected = (
        each.experts(x, choices, *map(each.matrix, layouts, weights), residual=x) for each in (backend, REFERENCE)
    )
    assert_near(actual, expected, 0.005)
    assert ("npu_grouped_matmul" in double.calls) == is_fused


@pytest.mark.parametrize(
    ("count", "inputs", "outputs", "mode", "is_tiled"),
    [
        (2, 16, 48, {}, True),
        (2, 24, 48, {}, False),
        (2, 16, 40, {}, False),
        (2, 16, 48, {"gmm_quant_mode": "A8W8"}, False),
        (2, 16, 64, {"gmm_quant_mode": "A8W8"}, True),
        (1, 24, 40, {}, True),
        (1, 16, 1, {}, False),
    ],
)
def test_only_matrices_that_fit_the_tiles_are_held_in_nz(double, count, inputs, outputs, mode, is_tiled):
    backend, layout = ascend(enable_weight_nz=True, **mode), Layout(inputs=inputs, outputs=(outputs,), count=count)
    weights, x = stack(layout), torch.randn(count, inputs).half()
    matrix = backend.matrix(layout, weights)
    y = matrices.multiply_groups(x, matrix, torch.tensor([1, 1])) if count > 1 else backend.linear(x, matrix)
    assert_near(y, torch.stack([each.weight @ row.float() for (each,), row in zip(weights, x, strict=True)]))
    assert double_operators.is_nz(matrix.tensors["weight"]) == is_tiled


@pytest.mark.parametrize(
    ("limit", "answer", "shape", "settings", "refusal"),
    [
        ("operator_limits.takes_rope", True, {}, {"exe_mode": "ge_graph"}, "RotaryMul"),
        ("matrices.takes_nz", True, {"moe_intermediate_size": 20}, {"enable_weight_nz": True}, "NZ tiles"),
        ("attention.sequences_per_call", 2, {"head_dim": 192}, {"dtype": torch.bfloat16}, "TND heads"),
    ],
)
def test_the_double_sees_a_limit_that_is_ignored(
    double, tmp_path, monkeypatch, limit, answer, shape, settings, refusal
):
    monkeypatch.setattr(f"treadle.backends.ascend.{limit}", lambda *_: answer)
    with pytest.raises(AssertionError, match=refusal):
        models.play(models.on_ascend(models.write(tmp_path, "moe", **shape), **settings))


@pytest.mark.parametrize(
    ("experts", "settings", "has_bias", "is_fused"),
    [
        (8, {"normalize": False, "scale": 2.0}, False, True),
        (8, {}, True, False),
        (12, {"groups": 4, "kept_groups": 2}, False, False),
        (12, {"sigmoid": True, "groups": 4, "kept_groups": 2, "scale": 2.5}, True, True),
        (12, {"sigmoid": True, "normalize": False}, True, False),
        (8, {"sigmoid": True, "groups": 4, "kept_groups": 2}, True, False),
        (260, {"sigmoid": True, "groups": 65, "kept_groups": 2}, True, False),
    ],
)
def test_routing(double, experts, settings, has_bias, is_fused):
    backend, routing = ascend(), Routing(**{"chosen": 3, "normalize": True} | settings)
    logits, bias = torch.randn(20, experts), torch.randn(experts) / 4 if has_bias else None
    actual, expected = (each.route(logits, routing, bias) for each in (backend, REFERENCE))
    torch.testing.assert_close(vars(actual), vars(expected))
    assert bool(double.calls) == is_fused


def test_no_rows_reach_no_operator(double):
    backend, x = ascend(), torch.empty(0, 8).half()
    gated, down, router, heads = (
        backend.matrix(int8(layout), stack(layout))
        for layout in (
            Layout(inputs=8, outputs=(6, 6), count=4, gate="silu"),
            Layout(inputs=6, outputs=(8,), count=4),
            Layout(inputs=8, outputs=(4,)),
            Layout(inputs=4, outputs=(3,), count=2, exact=True),
        )
    )
    choices = backend.route(backend.linear(x, router), Routing(chosen=2, normalize=True), None)
    assert backend.experts(backend.rms_norm(x, Norm(torch.ones(8), 1e-5)), choices, gated, down).shape == (0, 8)
    assert backend.linear_heads(x, heads).shape == (0, 6)
    assert not double.calls


@pytest.mark.parametrize(
    ("heads", "limits", "reason"),
    [
        (Heads(64, 1, 512, 1.0), {"context": 262144}, None),
        (Heads(4, 4, 528, 1.0), {}, "head size"),
        (Heads(65, 1, 64, 1.0), {}, "over 64"),
        (Heads(256, 8, 256, 1.0), {}, "too many heads"),
        (Heads(32, 8, 128, 1.0), {"context": 262145}, "--max-context"),
        (Heads(32, 8, 128, 1.0), {"blocks": {Paged(): 1 << 17}}, "--kv-cache-bytes"),
        (LatentHeads(128, 512, 64, 1.0, True), {}, None),
        (LatentHeads(48, 512, 64, 1.0, True), {}, "power of two"),
    ],
)
def test_the_limits_of_attention(heads, limits, reason):
    obstacle = operator_limits.attention_obstacle(
        heads, torch.bfloat16, dataclasses.replace(models.LIMITS, **{"blocks": {Paged(): 24}} | limits)
    )
    assert reason in obstacle if reason else obstacle is None


def test_a_rank_opens_its_own_device(double):
    double.devices = 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "device", lambda *name: name)  # Only torch_npu teaches torch this type.
        assert (device.open_device(1), double.device) == (("npu", 1), 1)
        double.devices = 1  # As when a scheduler shows each rank its own.
        assert (device.open_device(1), double.device) == (("npu", 0), 0)
    double.devices = 0
    with pytest.raises(UserError, match="sees none"):
        device.open_device(0)


def test_a_step_runs_on_the_backends_device_whichever_is_the_threads(double):
    backend = AscendBackend(Setup(models.LIMITS, device=torch.device("cpu", 1), exe_mode="eager"))
    run = backend.prepare(lambda batch: torch.tensor([[double.torch_npu.npu.current_device()]]))
    assert (models.play(run, [[(0, 0, 3, 1)], [(0, 3, 4, 1)]]).tolist(), double.device) == ([[1], [1]], 0)


def test_the_memory_of_a_dropped_model_counts_as_free(double):
    class Model:
        def __del__(self):
            double.cached_bytes += 1 << 30

    double.cached_bytes, model = 1 << 30, Model()
    model.cycle = model
    del model
    assert device.free_memory(models.CPU) == 3 << 30
    gc.collect()
    assert not double.cached_bytes


def test_missing_software_is_one_line(double, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "torch_npu")
    with pytest.raises(UserError, match=r"^[^\n]*torch-npu package, which is not installed$"):
        device.open_device(0)
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open\\nand more')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"\(libhccl.so: cannot open\); install CANN"):
        device.open_device(0)


def test_the_double_sees_the_wrong_order_of_routed_rows(double, tmp_path, monkeypatch):
    monkeypatch.setattr(backend_module, "_TOKEN_MAJOR", 0)
    folder = models.write(tmp_path, "moe")
    assert models.errors(models.play(models.on_ascend(folder)), models.play(models.on_reference(folder))).max() > 0.1


def test_the_double_holds_calls_to_the_wheels_schemas_and_meta_kernels(double):
    npu, x = double.torch_npu, torch.ones(2, 4, dtype=torch.int8)
    with pytest.raises(RuntimeError, match="eps"):
        npu.npu_rms_norm(torch.ones(2, 4), torch.ones(4), eps=1e-5)
    assert npu.npu_quant_matmul(x, x.T, torch.ones(2), pertoken_scale=torch.ones(2)).dtype == torch.int8
    with pytest.raises(RuntimeError, match="max_size should be greater than zero"):
        npu.npu_prefetch(x.to("meta"), None, 0)


def test_the_doubles_other_functions_take_what_the_real_ones_do(double):
    torchair, npugraph_ex = double.torchair, double.torch_npu.npu.npugraph_ex
    scopes = ("super_kernel", "npu_stream_switch", "limit_core_num", "npu_wait_tensor")
    for file, function in [
        *(("dynamo/torchair/scope/__init__.py", getattr(double_module, name)) for name in scopes),
        ("dynamo/torchair/npu_fx_compiler.py", torchair.get_npu_backend),
        ("dynamo/torchair/inference/_cache_compiler.py", torchair.inference.cache_compile),
        ("npu/npugraph_ex/inference/__init__.py", npugraph_ex.inference.cache_compile),
        ("npu/npugraph_ex/scope/__init__.py", npugraph_ex.scope.limit_core_num),
    ]:
        taken = [name for name in inspect.signature(function).parameters if name != "kwargs"]
        assert [name for name in wheel.parameters(file, function.__name__) if name in taken] == taken
