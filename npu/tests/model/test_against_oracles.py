import json
import logging

import pytest
import safetensors.torch
import torch
import transformers

from npu.tests import real_model, tiny
from npu.tests.model import plain_grok
from npu.tests.model.oracle import check_every_backend, check_logits, oracle
from treadle import LLM, Sampling

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    **{family: {"family": family} for family in tiny.FAMILIES if family != "grok-1"},
    "qwen3_moe, normalised": {
        "family": "qwen3_moe",
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [],
    },
    "deepseek_v3, plain queries": {
        "family": "deepseek_v3",
        "q_lora_rank": None,
        "rope_interleave": False,
        "rope_scaling": None,
    },
    "gemma3_text, newer keys": {
        "family": "gemma3_text",
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": tiny.YARN | {"rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
        "final_logit_softcapping": 2.0,
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
    "qwen3_5_text, other shapes": {
        "family": "qwen3_5_text",
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "head_dim": 24,
        "rope_parameters": None,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 3,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 8,
        "linear_conv_kernel_dim": 2,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "tied, sharded, bfloat16": {"tie_word_embeddings": True, "shards": 3, "dtype": torch.bfloat16},
    "biases, float16": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16},
    "one key head": {"num_key_value_heads": 1, "rope_theta": 500.0},
    "no grouping": {"num_key_value_heads": 6, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "mistral, by layer": {"family": "mistral", "layer_types": ["full_attention", "sliding_attention"]},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 4.0}},
    "an empty older block": {"rope_scaling": {}, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "yarn, original context outside": {"rope_scaling": tiny.YARN, "original_max_position_embeddings": 32},
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 50000.0},
    "yarn": {"rope_parameters": tiny.YARN | {"rope_theta": 1000.0}},
    "yarn, tuned": {
        "rope_scaling": tiny.YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 8, "truncate": False}
    },
}
PASSAGE = (
    "A treadle is a lever worked by the foot. Before electric motors, it drove looms, lathes, grindstones and sewing "
    "machines, and left both hands free for the work. The operator rocks a plate, a rod turns a crank, and a heavy "
    "wheel carries the motion through the moment when the foot can give no push."
)


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_checkpoints(tmp_path, variant):
    folder, ids = tiny.write_model(tmp_path, **VARIANTS[variant]), tiny.tokens(150)
    check_every_backend(folder, ids, oracle(folder)(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen2", "qwen3_moe", "granitemoe", "deepseek_v3", "gemma3_text", "qwen3_5_text"]
)
def test_checkpoints_as_transformers_saves_them(tmp_path, family):
    model = oracle(tiny.write_model(tmp_path / "ours", family))
    model.save_pretrained(tmp_path)
    check_logits(tmp_path, model)


def test_attn_factor_multiplies_yarns_gain(tmp_path):
    """transformers lacks the key. These are the numbers of DeepSeek-R1-0528-Qwen3-8B, and they cancel."""
    model = oracle(tiny.write_model(tmp_path / "theirs", rope_scaling=tiny.YARN | {"attention_factor": 1.0}))
    check_logits(tiny.write_model(tmp_path, rope_scaling=tiny.YARN | {"attn_factor": 0.8782488562869419}), model)


def test_mistral_by_layer_is_saved_again_as_ministral(tmp_path):
    model = oracle(tiny.write_model(tmp_path / "ours", **VARIANTS["mistral, by layer"]))
    model.save_pretrained(tmp_path)
    check_logits(tmp_path, model)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma3_text", "qwen3_5_text"])
def test_a_tied_model_saved_without_its_head(tmp_path, family):
    model = oracle(tiny.write_model(tmp_path / "ours", family, tie_word_embeddings=True))
    model.model.save_pretrained(tmp_path)
    check_logits(tmp_path, model)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "deepseek_v3"])
def test_experts_saved_as_they_lie_in_memory(tmp_path, family):
    model = oracle(tiny.write_model(tmp_path / "ours", family))
    model.save_pretrained(tmp_path, save_original_format=False, max_shard_size="200KB")
    check_logits(tmp_path, model)


@pytest.mark.parametrize(
    ("prefix", "in_layers"),
    [
        ("_orig_mod.", ""),
        ("module.", "_orig_mod."),
        ("pretrained_model.", ""),
        ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module."),
    ],
)
def test_a_model_saved_inside_its_wrappers(tmp_path, prefix, in_layers):
    model = oracle(tiny.write_model(tmp_path))
    state = {prefix + name.replace("mlp.", f"{in_layers}mlp."): each for name, each in model.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"architectures": ["FSDPLlamaForCausalLM"]}))
    check_logits(tmp_path, model)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma3": (transformers.Gemma3Config, VISION | {"image_size": 16, "patch_size": 1}),
    "qwen3_5": (transformers.Qwen3_5Config, {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}),
}


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("family", TOWERS)
def test_a_multimodal_checkpoint_runs_its_text_model(tmp_path, caplog, family, original_names):
    text, (kind, tower) = oracle(tiny.write_model(tmp_path / "text", f"{family}_text")), TOWERS[family]
    config = kind(text_config=text.config.to_dict(), vision_config=tower)
    model, ids = transformers.AutoModelForImageTextToText.from_config(config).eval(), tiny.tokens(50)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder := tmp_path / "whole", save_original_format=original_names)
    tiny.write_tokenizer(folder)
    assert json.loads((folder / "config.json").read_text())["model_type"] == family
    with caplog.at_level(logging.INFO, "treadle"):
        logits = LLM(folder, quant="none", dtype="float32").logits(ids)
    torch.testing.assert_close(logits, model(torch.tensor([ids])).logits[0].detach(), atol=2e-4, rtol=0)
    assert caplog.text.count("text only") == 1


def quiet_branches(tensors):
    """A norm cannot hide a wrong factor in an input that is far below its epsilon."""
    for name, tensor in tensors.items():
        tensor *= 1e-4 if name.endswith(("o_proj.weight", "linear_1.weight")) else 30 if ".post_" in name else 1


@pytest.mark.parametrize("edit", [lambda tensors: None, quiet_branches], ids=["plain", "quiet"])
def test_grok(tmp_path, edit):
    folder, ids = tiny.write_model(tmp_path, "grok-1", edit=edit), tiny.tokens(150)
    expected = plain_grok.logits(folder, ids).float()
    check_every_backend(folder, ids, expected)
    if edit is quiet_branches:
        for mistake in ("renormalise", "scale_output", "exact_gelu", "no_cap"):
            assert (plain_grok.logits(folder, ids, mistake) - expected).abs().max() > 4e-4, mistake


@pytest.fixture(scope="module")
def smollm2():
    return oracle(real_model.folder())


def test_smollm2_in_float32(smollm2):
    llm = LLM(real_model.folder(), quant="none", dtype="float32")
    prompt = llm.encode(PASSAGE)
    new = llm.generate([prompt], Sampling(max_new_tokens=24, ignore_eos=True))[0].token_ids
    expected = smollm2(torch.tensor([prompt + new])).logits[0]
    torch.testing.assert_close(llm.logits(prompt + new), expected, atol=1e-3, rtol=0)
    assert new == expected[len(prompt) - 1 : -1].argmax(-1).tolist()


def test_smollm2_in_int8(smollm2):
    llm, tokenizer = LLM(real_model.folder()), transformers.AutoTokenizer.from_pretrained(real_model.folder())
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = llm.chat_prompt(messages)
    assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert llm.generate([prompt])[0].text == "The capital of France is Paris."
    ids = tokenizer.encode(PASSAGE)
    ours, theirs = llm.logits(ids).log_softmax(-1), smollm2(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 0.005
