import json

import pytest
import torch

from npu.tests import tiny
from treadle import LLM, UserError

NORM = "model.layers.1.input_layernorm.weight"


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MptForCausalLM"], "model_type": "mpt"}, "unknown architecture MptForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unknown architecture"),
        ({"architectures": None, "model_type": "t5"}, "model_type 't5'"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "unknown RoPE kind 'spiral'"),
        ({"rope_parameters": {"type": "linear"}}, "rope_parameters: factor is missing"),
        ({"rope_scaling": tiny.YARN | {"ramp": 2}}, "rope_scaling: Treadle's yarn RoPE has no ramp"),
        ({"rope_scaling": {"factor": 8}}, "default RoPE has no factor"),
        ({"rope_scaling": tiny.YARN, "rope_parameters": {"rope_theta": 500}}, "hides the rope_theta"),
        (tiny.FAMILIES["gemma3_text"] | {"rope_parameters": tiny.YARN}, "rope_type must stand under"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types has sliding_attention for layer 1"),
        ({"is_causal": False}, "is_causal is false"),
        (tiny.FAMILIES["deepseek_v3"] | {"scoring_func": "softmax"}, "scoring_func must be sigmoid"),
        ({"partial_rotary_factor": 0.5}, "whole head"),
        (tiny.FAMILIES["gemma3_text"] | {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        (tiny.FAMILIES["gemma3_text"] | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (tiny.FAMILIES["gemma3_text"] | {"hidden_activation": "relu"}, "hidden_activation must be"),
        (tiny.FAMILIES["qwen3_5_text"] | {"layer_types": ["conv"] * 3}, "layer_types must name linear_attention or"),
        (tiny.FAMILIES["qwen3_5_text"] | {"linear_num_key_heads": 4}, "cannot share 4 key heads"),
        ({"hidden_act": "relu"}, "unknown hidden_act 'relu'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "70"}, "hidden_size must be"),
        ({"num_key_value_heads": 4}, "cannot share 4"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number from 1 to 1,024"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 100}, r"gate_proj.weight has shape \[101, 78\], but config.json implies \[100, 78\]"),
        ({"intermediate_size": 10**12}, "too big for the memory"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "already quantised"),
    ],
    ids=str,
)
def test_a_bad_config(tmp_path, changes, message):
    edit_config(tiny.write_model(tmp_path), **changes)
    with pytest.raises(UserError, match=message):
        LLM(tmp_path)


SHARD = "model-1-of-2.safetensors"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (SHARD, None, f"{SHARD} is missing"),
        (SHARD, lambda data: data[:-10], f"{SHARD} is truncated"),
        (SHARD, lambda data: b"", f"{SHARD} is truncated"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n", f"{SHARD} is truncated or damaged"),
        ("model.safetensors.index.json", None, "has neither"),
        ("model.safetensors.index.json", lambda data: data.replace(b'"model-0', b'"../model-0'), "beside it"),
        ("config.json", None, "no config.json"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", lambda data: data[:99], "not a valid tokenizer"),
    ],
)
def test_a_damaged_file(tmp_path, name, damage, message):
    path = tiny.write_model(tmp_path, shards=2) / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(UserError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors.update({NORM: tensors[NORM].to(torch.int8)}), f"{NORM} is I8"),
    ],
)
def test_a_bad_tensor(tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        LLM(tiny.write_model(tmp_path, edit=edit))


def test_pickles_are_refused(tmp_path):
    (tiny.write_model(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="only pickled weights"):
        LLM(tmp_path)


def test_an_adapter_is_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="only an adapter"):
        LLM(tmp_path)


def test_a_tied_checkpoint_may_hold_a_head_too_or_only_the_head(tmp_path):
    def logits(name, **options):
        return LLM(tiny.write_model(tmp_path / name, **options)).logits([1, 2])

    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    assert torch.equal(logits("head", tie_word_embeddings=True, edit=rename), logits("tied", tie_word_embeddings=True))
    untied = logits("both")
    edit_config(tmp_path / "both", tie_word_embeddings=True)
    assert torch.equal(LLM(tmp_path / "both").logits([1, 2]), untied)


def test_files_saved_on_windows(tmp_path):
    messages = [{"role": "user", "content": "hi"}]
    clean = LLM(tiny.write_model(tmp_path, shards=2))
    expected = clean.generate([clean.chat_prompt(messages)])
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=2), encoding="utf-8-sig", newline="\r\n")
    llm = LLM(tmp_path)
    assert llm.generate([llm.chat_prompt(messages)]) == expected
