"""The families of families.yaml against transformers."""

import dataclasses
import functools
import json
import logging
import math

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations import finegrained_fp8, mxfp4

from npu.tests import tiny
from npu.tests.model.oracle import check_every_backend, check_logits, logits_of, oracle
from treadle import LLM, UserError
from treadle.config.json_file import Config
from treadle.model import families
from treadle.model.parameters import VectorSpec

_LONG_ROPE = tiny.MORE_FAMILIES["phi3"]["rope_scaling"]
VARIANTS = {
    "gemma4_text, dense and unshared": {
        "enable_moe_block": False,
        "num_kv_shared_layers": 0,
        "attention_k_eq_v": False,
        "layer_types": None,
        "attention_bias": True,
    },
    "gemma4_text, no per-layer inputs": {"hidden_size_per_layer_input": 0, "use_double_wide_mlp": False},
    "gpt2, other scales": {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu", "n_inner": None},
    "phi3, older name": {"rope_scaling": _LONG_ROPE | {"type": "su"}, "sliding_window": 600},
    "smollm3, by interval": {"no_rope_layers": None, "no_rope_layer_interval": 2, "use_sliding_window": False},
    "glm4_moe, plain heads": {"use_qk_norm": False, "attention_bias": False, "n_group": 2, "norm_topk_prob": False},
    "lfm2, newer keys": {
        "layer_types": ["full_attention", "conv", "conv"],
        "conv_bias": False,
        "conv_L_cache": 2,
        "block_auto_adjust_ff_dim": False,
    },
    "granitemoehybrid, dense": {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 1},
    "granitemoehybrid, no attention": {"layer_types": None, "time_step_limit": [0.5, 0.9], "mamba_conv_bias": False},
    "nemotron_h, no latent": {"moe_latent_size": None, "hybrid_override_pattern": "EM*-M", "use_bias": True},
    "nemotron_h, dense with biases": {"hybrid_override_pattern": "M-*-M", "mlp_bias": True},
    "glm_moe_dsa, by frequency": {"index_topk_pattern": None, "index_topk_freq": 2},
    "deepseek_v4, runs longer than the window": {"compress_rate_hca": None, "compress_rate_csa": 12, "index_topk": 7},
}


def write(folder, variant):
    overrides = {key: value for key, value in VARIANTS.get(variant, {}).items() if value is not None}
    family = variant.partition(",")[0]
    with pytest.MonkeyPatch.context() as patch:
        kept = {key: value for key, value in tiny.ALL_FAMILIES[family].items() if key not in VARIANTS.get(variant, {})}
        patch.setitem(tiny.ALL_FAMILIES, family, kept)
        return tiny.write_model(folder, family, **overrides)


@pytest.mark.parametrize(
    "variant", [*tiny.MORE_FAMILIES, *(pytest.param(each, marks=pytest.mark.slow) for each in VARIANTS)]
)
def test_a_checkpoint_as_published_and_as_transformers_saves_it(tmp_path, caplog, variant):
    model = oracle(folder := write(tmp_path / "published", variant))
    with caplog.at_level(logging.INFO, "treadle"):
        check_logits(folder, model, 150, max_step_tokens=64)
    assert "weights" in caplog.text
    assert "in plain torch" not in caplog.text
    for original in (True, False):
        model.save_pretrained(tmp_path / str(original), save_original_format=original)
        check_logits(tmp_path / str(original), model)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.MORE_FAMILIES)
def test_every_backend_and_format(tmp_path, family):
    folder, ids = tiny.write_model(tmp_path, family), tiny.tokens(150)
    check_every_backend(folder, ids, logits_of(oracle(folder), ids))


def test_longrope_takes_its_short_factors_in_a_short_context(tmp_path):
    check_logits(tmp_path, oracle(tiny.write_model(tmp_path, "phi3")), 32, max_context=32)


def test_a_draft_model_with_too_few_learned_positions_is_refused(tmp_path):
    draft = tiny.write_model(tmp_path / "draft", "gpt2", n_positions=64)
    with pytest.raises(UserError, match="only 64 positions; set --max-context"):
        LLM(tiny.write_model(tmp_path), next_n=2, draft_model_path=draft)


def test_an_int8_cache_that_layers_would_share_is_refused(tmp_path):
    with pytest.raises(UserError, match="int8 is not implemented for layers that share a cache"):
        LLM(tiny.write_model(tmp_path, "gemma4_text"), kv_cache_dtype="int8")


def test_kimi_k2_is_deepseek_v3(tmp_path):
    model = oracle(tiny.write_model(tmp_path / "theirs", "deepseek_v3"))
    check_logits(tiny.write_model(tmp_path, "deepseek_v3", model_type="kimi_k2"), model)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WHOLES = {
    "gemma4_text": transformers.Gemma4Config,
    "ministral3": functools.partial(transformers.Mistral3Config, vision_config=_TOWER, tie_word_embeddings=False),
    "qwen3_5_moe_text": functools.partial(transformers.Qwen3_5MoeConfig, vision_config=_TOWER | {"depth": 1}),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", WHOLES)
def test_a_multimodal_checkpoint_runs_its_text_model(tmp_path, caplog, family):
    text = oracle(tiny.write_model(tmp_path / "text", family))
    model = transformers.AutoModelForImageTextToText.from_config(WHOLES[family](text_config=text.config.to_dict()))
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.weight = text.lm_head.weight
    model.save_pretrained(tmp_path)
    with caplog.at_level(logging.INFO, "treadle"):
        check_logits(tmp_path, text)
    assert caplog.text.count("text only") == 1


def _bytes(*shape, least=0, most=256):
    return torch.randint(least, most, shape, generator=torch.Generator().manual_seed(shape[-2]), dtype=torch.uint8)


def _mxfp4(name, weight):
    if not name.endswith("_proj"):
        return {name: weight}, weight
    groups = len(weight), weight.shape[2], weight.shape[1] // 32
    blocks, scales = _bytes(*groups, 16), _bytes(*groups, least=120, most=124)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, mxfp4.convert_moe_packed_tensors(
        blocks, scales
    ).float()


def _fp4_and_fp8(name, weight):
    if not name.endswith(("w1.weight", "w2.weight", "wq_a.weight")):
        return {name: weight}, weight
    rows, columns = weight.shape
    values, scales = _bytes(rows, columns // 2).view(torch.int8), _bytes(rows, columns // 32, least=120, most=124)
    if ".experts." not in name:
        values, scales = (weight * 32).to(torch.float8_e4m3fn), scales[: rows // 32].contiguous()
    scales = scales.view(torch.float8_e8m0fnu)
    exact = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    return {name: values, name.replace(".weight", ".scale"): scales}, exact


def _fp8_with_one_scale(name, weight):
    if "_proj" not in name:
        return {name: weight}, weight
    values, scale = (weight * 50).to(torch.float8_e4m3fn), torch.tensor(0.02)
    return {name: values, f"{name}_scale_inv": scale}, values.float() * scale


QUANTISED = {
    "gpt_oss": (_mxfp4, {"quant_method": "mxfp4"}),
    "deepseek_v4": (_fp4_and_fp8, {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    "ministral3": (_fp8_with_one_scale, {"quant_method": "fp8", "weight_block_size": None}),
}


@pytest.mark.parametrize("family", QUANTISED)
def test_the_published_number_formats(tmp_path, family):
    (quantise, settings), stored = QUANTISED[family], {}
    sizes = {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 64, "q_lora_rank": 64}

    def round_off(tensors):
        for name, weight in tensors.items():
            pieces, tensors[name] = quantise(name, weight)
            stored.update(pieces)

    model = oracle(tiny.write_model(tmp_path / "floats", family, edit=round_off, **sizes))
    tiny.write_model(tmp_path, family, quantization_config=settings, **sizes)
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    check_logits(tmp_path, model)


def test_post_norm_norms_each_sum_with_the_residual(tmp_path, monkeypatch):
    def post_norm(config):
        spec = families.gpt2.gpt2(config)
        return dataclasses.replace(spec, layers=[dataclasses.replace(each, post_norm=True) for each in spec.layers])

    model, ids = oracle(tiny.write_model(tmp_path, "gpt2")), tiny.tokens(30)
    hidden = model.transformer.wte(torch.tensor([ids])) + model.transformer.wpe.weight[:30]
    for block in model.transformer.h:
        hidden = block.ln_1(hidden + block.attn(hidden, attention_mask=torch.full((30, 30), -1e9).triu(1))[0])
        hidden = block.ln_2(hidden + block.mlp(hidden))
    monkeypatch.setitem(families._FAMILIES, "gpt2", ("GPT2LMHead", post_norm))
    logits = LLM(tmp_path, quant="none", dtype="float32").logits(ids)
    torch.testing.assert_close(logits, model.lm_head(model.transformer.ln_f(hidden))[0], atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.MORE_FAMILIES)
def test_a_model_of_full_size_declares_as_many_weights_as_transformers_has(tmp_path, family):
    """Its default config is, for most families, that of a published model."""
    settings = {"step3p5": {"sliding_window": 512}, "glm4_moe": {"head_dim": 128}}.get(family, {})
    (config := transformers.AutoConfig.for_model(family, **settings)).save_pretrained(tmp_path)
    spec = dataclasses.replace(families.read_spec(Config.read(tmp_path / "config.json")), predictor=None)
    declared = {}
    for weight in spec.weights():
        if isinstance(weight, VectorSpec):
            declared[weight.name] = math.prod(weight.shape)
        else:
            linears = {part.linear for parts in weight.stack for part in parts}
            declared |= {each.name: math.prod(each.shape) + each.bias * each.shape[0] for each in linears}
    with torch.device("meta"):
        kind = transformers.Step3p7TextModel if family == "step3p5" else transformers.AutoModel
        model = kind(config) if family == "step3p5" else kind.from_config(config)
    declared.pop("lm_head", None)
    assert sum(declared.values()) == sum(each.numel() for each in model.state_dict().values())


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma4_text", {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention must be "vision"'),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers leaves a kind of layer with no cache"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 9}}}, "but not sliding_window"),
        ("gpt2", {"activation_function": "tanh"}, "activation_function must be"),
        ("phi3", {"rope_scaling": _LONG_ROPE | {"long_factor": [1]}}, "long_factor must be a list of 3 numbers"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type must be"),
        ("nemotron_h", {"hybrid_override_pattern": "M?"}, "layers_block_type must name"),
        ("granitemoehybrid", {"time_step_limit": [2, 1]}, "time_step_limit must be"),
        ("glm_moe_dsa", {"index_topk_pattern": "SFF"}, "the first layer must have an indexer"),
        ("step3p5", {"swiglu_limits": [0]}, "swiglu_limits must have a number for each layer"),
        ("deepseek_v4", {"compress_ratios": [0, 2, 2]}, "layer_types must name"),
        ("lfm2", {"model_type": "lfm2_moe"}, "the nearest model types that Treadle runs are .*lfm2"),
    ],
    ids=json.dumps,
)
def test_a_key_that_treadle_cannot_follow_is_refused_by_name(family, changes, message):
    with pytest.raises(UserError, match=message):
        families.read_spec(Config(tiny.CONFIG | tiny.ALL_FAMILIES[family] | changes, "config.json"))
