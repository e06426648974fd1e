"""Whole models on the test double, against the reference backend in float32."""

import numpy as np
import pytest
import torch

from npu.tests import tiny
from npu.tests.backends.ascend import double_operators, models
from npu.tests.backends.ascend.double import ATTENTION
from treadle import LLM, Sampling
from treadle.backends.ascend import operator_limits

ATTENDING = {"npu_rms_norm", "npu_rotary_mul", "npu_scatter_nd_update_", ATTENTION, "npu_swiglu"}
MIXING = {"npu_moe_init_routing_v2", "npu_grouped_matmul", "npu_moe_finalize_routing"}


def errors(folder, **settings):
    return models.errors(models.play(models.on_ascend(folder, **settings)), models.play(models.on_reference(folder)))


@pytest.mark.parametrize(
    ("model", "operators"),
    [
        ("dense", ATTENDING),
        ("windowed", ATTENDING),
        ("local_and_global", ATTENDING - {"npu_swiglu"}),
        ("moe", ATTENDING | MIXING | {"npu_moe_gating_top_k_softmax"}),
        ("scaled_moe", ATTENDING | MIXING | {"npu_moe_gating_top_k_softmax"}),
        ("latent", ATTENDING | MIXING | {"npu_moe_gating_top_k"}),
    ],
)
def test_the_fused_operators_give_the_reference_logits(double, tmp_path, caplog, model, operators):
    assert errors(models.write(tmp_path, model)).max() < 0.005
    assert set(double.calls) == operators
    assert not caplog.messages


@pytest.mark.parametrize("model", ["dense", "wide_windowed"])
def test_prompts_share_one_call_in_bfloat16_with_heads_of_128(double, tmp_path, model):
    assert errors(models.write(tmp_path, model, torch.bfloat16), dtype=torch.bfloat16).max() < 0.04
    assert double.layouts == {("TND", False), ("BSND", False), ("BSND", True)}


def test_prompts_have_a_call_each_with_heads_of_192(double, tmp_path):
    assert errors(models.write(tmp_path, "dense", torch.bfloat16, head_dim=192), dtype=torch.bfloat16).max() < 0.04
    assert double.layouts == {("BSND", False), ("BSND", True)}


def test_prompts_share_no_call_past_its_limit_of_tokens(double, tmp_path, monkeypatch):
    monkeypatch.setattr(operator_limits, "_MOST_PACKED_TOKENS", 50)  # The first step has 55.
    monkeypatch.setattr(double_operators, "MOST_PACKED_TOKENS", 50)
    assert errors(models.write(tmp_path, "dense", torch.bfloat16), dtype=torch.bfloat16).max() < 0.04


@pytest.mark.parametrize(("head_dim", "is_fused"), [(64, True), (80, False)])
def test_rope_in_a_ge_graph_is_fused_only_for_multiples_of_64(double, tmp_path, head_dim, is_fused):
    folder = models.write(tmp_path, "dense", head_dim=head_dim)
    logits = models.play(models.on_ascend(folder, exe_mode="ge_graph"))
    assert double.replays == models.REPLAYS
    assert (double.calls["npu_rotary_mul"] * 2 == double.calls["npu_scatter_nd_update_"]) == is_fused
    np.testing.assert_array_equal(logits, models.play(models.on_ascend(folder, exe_mode="npugraph_ex")))


@pytest.mark.parametrize(
    ("model", "dtype", "reason"),
    [
        ("odd_heads", torch.float16, "head size 20"),
        ("odd_latent", torch.float16, "not 512 and 64 wide"),
        ("capped", torch.float16, "scores are capped"),
        ("moe", torch.float32, "float32"),
    ],
)
def test_attention_outside_the_limits_is_plain_and_eager_and_says_why(double, tmp_path, caplog, model, dtype, reason):
    assert errors(models.write(tmp_path, model), dtype=dtype, exe_mode="replay").max() < 0.005
    assert ATTENTION not in double.calls
    assert not double.graphs
    assert len(caplog.messages) == 2
    assert reason in caplog.messages[0]
    assert "decode stays eager" in caplog.messages[1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("settings", "operators"),
    [
        ({"int8": True}, {"npu_weight_quant_batchmatmul"}),
        ({"mm_quant_mode": "A8W8"}, {"npu_dynamic_quant", "npu_quant_matmul"}),
        ({"gmm_quant_mode": "a8w8", "enable_weight_nz": True}, {"npu_dynamic_quant", "npu_format_cast"}),
    ],
)
def test_int8_stays_near_the_reference(double, tmp_path, dtype, settings, operators):
    # The median, because rounding sends a few tokens to other experts.
    assert np.median(errors(models.write(tmp_path, "moe", dtype), dtype=dtype, **settings)) < 0.05
    assert set(double.calls) - ATTENDING - MIXING == operators | {"npu_moe_gating_top_k_softmax"}


@pytest.mark.parametrize("model", ["windowed", "latent"])
def test_requests_that_outnumber_the_pages_are_cut_into_several_calls(double, tmp_path, model):
    folder = models.write(tmp_path, model)
    script = [[(0, 0, 48, 1)], [(0, 48, 60, 12)]]  # As twelve requests, the second step would read 48 pages.
    logits = models.play(models.on_ascend(folder, exe_mode="replay"), script)
    assert models.errors(logits, models.play(models.on_reference(folder), script)).max() < 0.005
    assert not double.graphs


def test_sequences_that_share_a_prefix_may_count_more_pages_than_the_cache_has(double, tmp_path):
    folder = models.write(tmp_path, "latent")
    settings = {"device": "cpu", "quant": "none", "dtype": "float16", "threads": 1, "max_context": 96}
    prompts, sampling = [tiny.tokens(64) + tiny.tokens(3, seed) for seed in range(4)], Sampling(max_new_tokens=4)
    tight = LLM(folder, backend="ascend", kv_cache_bytes=9 * 16 * 576 * 2 * 2, **settings)
    tight.generate(prompts[:1], sampling)
    assert tight.generate(prompts, sampling) == LLM(folder, backend="reference", **settings).generate(prompts, sampling)


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_a_recurrence_runs_in_plain_torch_and_says_so(double, tmp_path, caplog, quant):
    folder = models.write(tmp_path, "hybrid")
    assert errors(folder, int8=quant == "int8", exe_mode="replay").max() < (0.005 if quant == "none" else 0.06)
    assert (set(double.calls) >= ATTENDING, double.graphs) == (True, [])
    LLM(folder, backend="ascend", device="cpu", quant=quant, dtype="float16")
    assert caplog.messages[-1].endswith("in plain torch: convolve, delta_rule, gate")


@pytest.mark.parametrize("model", ["moe", "local_and_global"])
@pytest.mark.parametrize("exe_mode", ["replay", "ge_graph"])
def test_llm_generates_the_reference_tokens(double, tmp_path, exe_mode, model):
    folder = models.write(tmp_path, model)
    settings = {"device": "cpu", "quant": "none", "dtype": "float16", "threads": 1, "max_step_tokens": 24}
    ascend, reference = (
        LLM(folder, backend="ascend", exe_mode=exe_mode, **settings),
        LLM(folder, backend="reference", **settings),
    )
    prompts, sampling = [tiny.tokens(count, count) for count in (1, 40, 9)], Sampling(max_new_tokens=8)
    assert ascend.generate(prompts, sampling) == reference.generate(prompts, sampling)
    assert double.replays


@pytest.mark.parametrize("family", tiny.MORE_FAMILIES)
def test_the_fused_operators_mix_with_the_defaults(double, tmp_path, family):
    """A median, since float16 now and then changes a token's experts."""
    settings = tiny.MORE_FAMILIES[family]
    sizes = {"head_dim": 80, "global_head_dim": 32} if "head_dim" not in settings else {}
    assert np.median(errors(tiny.write_model(tmp_path, family, dtype=torch.float16, **sizes))) < 0.01
