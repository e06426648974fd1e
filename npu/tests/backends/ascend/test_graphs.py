"""The graph modes and the recipe's switches, on the test double."""

import functools

import numpy as np
import pytest
import torch

import treadle_jit
from npu.tests.backends.ascend import models
from treadle.backends.ascend import jit
from treadle.backends.ascend.backend import AscendBackend
from treadle.backends.ascend.scopes import Scopes
from treadle_common.errors import UserError
from treadle_jit.backends import registry

OVERLAP = {"enable_multi_streams": 2, "enable_limit_core": True, "enable_prefetch": True}


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    """With routed and shared experts."""
    return models.write(tmp_path_factory.mktemp("latent"), "latent")


def assert_like_eager(logits, folder):
    assert models.errors(logits, models.play(models.on_ascend(folder))).max() < 0.005


@pytest.mark.parametrize(
    ("model", "exe_mode", "switches"),
    [
        ("latent", "ge_graph", OVERLAP | {"enable_superkernel": True}),
        ("latent", "npugraph_ex", {"enable_prefetch": True}),
        ("moe", "ge_graph", {}),
        pytest.param("windowed", "npugraph_ex", {"int8": True}, marks=pytest.mark.slow),
        pytest.param("moe", "ge_graph", {"mm_quant_mode": "A8W8", "gmm_quant_mode": "A8W8"}, marks=pytest.mark.slow),
    ],
)
def test_dynamo_traces_decode_once_and_whole(tracing_double, tmp_path, model, exe_mode, switches, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)  # In the eager steps.
    folder = models.write(tmp_path, model)
    logits = models.play(models.on_ascend(folder, exe_mode=exe_mode, **switches))
    assert ([mode for mode, _ in tracing_double.graphs], tracing_double.replays) == ([exe_mode], models.REPLAYS)
    assert models.errors(logits, models.play(models.on_ascend(folder, **switches))).max() < 0.005


@pytest.mark.parametrize("exe_mode", ["replay", "acl_graph"])
def test_the_other_names_mean_npugraph_ex(double, latent, exe_mode):
    models.play(models.on_ascend(latent, exe_mode=exe_mode, enable_superkernel=True, enable_static_kernel=True))
    options = {"frozen_parameter": True, "static_kernel_compile": True, "super_kernel_optimize": True}
    assert double.graphs == [("npugraph_ex", options)]
    assert not double.markers


def test_ge_takes_scopes_as_markers(double, latent):
    logits = models.play(models.on_ascend(latent, exe_mode="ge_graph", enable_superkernel=True, **OVERLAP))
    shared_experts = ["stream shared_experts 0", "cores 8 16", "end", "end"]
    step = ["super_kernel decode stream-fusion=1", *shared_experts, "cores 16 32", "end", "end"]
    assert double.markers == step * models.REPLAYS
    assert double.calls["npu_prefetch"] == 2 * len(models.SCRIPT)
    assert_like_eager(logits, latent)


@pytest.mark.parametrize("exe_mode", ["eager", "npugraph_ex"])
def test_shared_experts_run_on_a_real_side_stream_with_no_race(double, latent, exe_mode):
    run = models.on_ascend(latent, exe_mode=exe_mode, **OVERLAP)
    with double.streams:
        logits = models.play(run, models.SCRIPT[:4])
    (side,) = double.side_streams
    assert {cores for _, cores in side.work} == {(8, 16)}
    assert sum("swiglu" in operator for operator, _ in side.work) == 4
    assert {cores for operator, cores in double.streams.default.work if "grouped_matmul" in operator} == {(16, 32)}
    assert not double.streams.unkept
    assert models.errors(logits, models.play(models.on_ascend(latent), models.SCRIPT[:4])).max() < 0.005


def test_a_missing_join_is_seen_as_a_race(double, latent, monkeypatch):
    monkeypatch.setattr(Scopes, "join", lambda *arguments: None)
    run = models.on_ascend(latent, enable_multi_streams=True)
    with double.streams, pytest.raises(AssertionError, match="races"):
        models.play(run)


@pytest.mark.parametrize("exe_mode", ["ge_graph", "npugraph_ex"])
def test_the_compile_cache_tells_models_apart_by_all_but_their_weights(double, tmp_path, exe_mode):
    def key(name, script=models.SCRIPT[:4], **overrides):
        folder = models.write(tmp_path / name, "moe", **overrides)
        run = models.on_ascend(folder, exe_mode=exe_mode, enable_cache_compile=True, output_path=tmp_path)
        models.play(run, script)
        return double.cache_keys[-1]

    first = key("first")
    assert first[0] == str(tmp_path / "compile_cache")
    assert key("reweighted", edit=lambda tensors: tensors["model.norm.weight"].mul_(2)) == first
    assert key("later", models.SCRIPT[:2] + models.SCRIPT[3:4]) == first
    assert key("other_epsilon", rms_norm_eps=1e-3) != first
    assert key("one_row", [[(0, 0, 1, 1)]]) != first
    assert len(double.cache_keys) == 5


def test_padding_writes_to_no_page_that_is_in_use(double, latent):
    # The first sequence's fourth page is page 0, and its third is the last.
    script = [[(0, 0, 50, 1)], *([(0, start, start + 3, 3)] for start in (50, 53, 56))]
    padded, exact = (models.play(models.on_ascend(latent, exe_mode=mode), script) for mode in ("replay", "eager"))
    assert double.replays == 2
    np.testing.assert_allclose(padded, exact, atol=0.01)


def test_decode_that_cannot_be_compiled_stays_eager_and_says_so_once(tracing_double, latent, monkeypatch, caplog):
    monkeypatch.setattr(AscendBackend, "prefetch", lambda *args, **kwargs: torch._dynamo.graph_break())
    assert_like_eager(models.play(models.on_ascend(latent, exe_mode="ge_graph")), latent)
    (message,) = (record.getMessage() for record in caplog.records if record.name == "treadle")
    assert message.startswith("decode stays eager, as ge_graph could not compile it: ")
    assert not tracing_double.replays


def fail_after_replay(double, number):
    """As a capture does after its warm-up, when the step has already written the cache."""
    compiled = double.compiled

    def run(graph, *arguments):
        logits = graph(*arguments)
        if double.replays == number:
            raise RuntimeError("E19999: inner error\nand more")
        return logits

    double.compiled = lambda *arguments: functools.partial(run, compiled(*arguments))


@pytest.mark.parametrize("exe_mode", ["ge_graph", "npugraph_ex"])
def test_a_graph_that_fails_in_its_first_call_leaves_decode_eager(double, latent, caplog, exe_mode):
    fail_after_replay(double, 1)
    assert_like_eager(models.play(models.on_ascend(latent, exe_mode=exe_mode)), latent)
    assert caplog.messages == [f"decode stays eager, as {exe_mode} could not compile it: E19999: inner error"]
    assert double.replays == 1


def test_a_failure_of_a_graph_that_has_run_is_not_hidden(double, latent):
    fail_after_replay(double, 2)
    with pytest.raises(RuntimeError, match="E19999"):
        models.play(models.on_ascend(latent, exe_mode="replay"))


def test_switches_that_can_do_nothing_are_named(double, latent, caplog):
    models.on_ascend(latent, enable_superkernel=True, enable_limit_core=True, enable_multi_streams=0, enable_pypto=True)
    assert caplog.messages == [
        "enable_superkernel needs a graph mode, and is ignored",
        "enable_limit_core needs enable_multi_streams, and is ignored",
    ]


@pytest.mark.parametrize("switch", [{"mm_quant_mode": "A4W4"}, {"enable_prefetch": "false"}])
def test_a_bad_switch_is_refused_by_name(double, latent, switch):
    with pytest.raises(UserError, match=f"^{next(iter(switch))} must be"):
        models.on_ascend(latent, **switch)


@pytest.mark.parametrize("name", ["ge_graph", "npugraph_ex"])
def test_the_jit_has_both_modes_for_modules_on_an_npu(tracing_double, monkeypatch, name):
    monkeypatch.setattr(registry, "_BACKENDS", {})
    jit.register.__wrapped__()
    module, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.SiLU()).eval(), torch.randn(2, 4)

    def attempt():
        fast = treadle_jit.optimize(module, (x,), backends=[name], cache=False, progress=False)
        return treadle_jit.get_report(fast).attempts[0]

    assert "not on an Ascend NPU" in attempt().reason
    monkeypatch.setattr(jit, "_DEVICE_TYPE", "cpu")
    assert attempt().error == 0
    assert {mode for mode, _ in tracing_double.graphs} == {name}
