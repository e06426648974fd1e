"""Against llama.cpp's own vocabularies and converter. TREADLE_LLAMA_CPP names the folder of its source."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from npu.tests import tiny
from treadle import LLM
from treadle.text.gguf_vocabulary import tokenizer_files
from treadle.text.tokenizer import load_tokenizer
from treadle.weights.gguf.architectures import ARCHITECTURES
from treadle.weights.gguf.header import read_header

SOURCE = Path(os.environ.get("TREADLE_LLAMA_CPP", ""))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TREADLE_LLAMA_CPP" not in os.environ, reason="TREADLE_LLAMA_CPP names no folder"),
]

VOCABULARIES = (
    "command-r deepseek-coder deepseek-llm gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"
)
SEPARATOR = "\n__ggml_vocab_test__\n"
WIDE = {"hidden_size": 192, "intermediate_size": 64, "head_dim": 32, "rope_theta": 500.0}
EXPERTS = {"moe_intermediate_size": 32}
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4, "rope_theta": None}
DELTA_NET |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.25}}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0}
NEMOTRON = EXPERTS | {
    "mamba_head_dim": 64,
    "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 96,
    "conv_kernel": 4,
}
NEMOTRON |= {"n_shared_experts": 1, "norm_topk_prob": True, "n_group": 1, "layer_norm_epsilon": 1e-5}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "head_dim": None}
SPARSE = EXPERTS | LATENT | {"index_topk": 25, "index_head_dim": 32, "n_shared_experts": 1, "norm_topk_prob": True}
SPARSE |= {"scoring_func": "sigmoid"}


def pack_experts(tensors):
    """DeepSeek-V4's are published in MXFP4, and the converter takes no others."""
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if ".experts." in name]:
        rows, columns = tensors[name].shape
        tensors[name] = torch.randint(-128, 128, (rows, columns // 2), generator=generator, dtype=torch.int8)
        exponents = torch.randint(121, 123, (rows, columns // 32), generator=generator, dtype=torch.uint8)
        tensors[name.replace(".weight", ".scale")] = exponents


# What GGUF has no key for is set to what llama.cpp takes it to be.
MODELS = {
    "llama": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "mistral": {"sliding_window": None},
    "mixtral": {},
    "ministral3": {"rope_theta": None},
    "qwen2": {"use_sliding_window": False, "rope_scaling": tiny.YARN},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 64, "partial_rotary_factor": 0.25},
    "granite": {},
    "granitemoe": {},
    "gemma2": {"query_pre_attn_scalar": 32, "rope_theta": 1e4, "tie_word_embeddings": True},
    "gemma3_text": {
        "query_pre_attn_scalar": 32,
        "sliding_window_pattern": 6,
        "num_hidden_layers": 6,
        "vocab_size": 257,
        "rope_local_base_freq": 1e4,
    },
    "phi3": {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.5, 3.0] * 4}},
    "smollm3": {"use_sliding_window": False, "tie_word_embeddings": True},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_scaling": tiny.YARN | {"truncate": False}},
    "gpt2": {"n_embd": 192, "n_inner": 768, "n_ctx": 512, "layer_norm_epsilon": 1e-5},
    "lfm2": {
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_L_cache": 3,
        "norm_eps": 1e-5,
        "conv_bias": False,
        "block_ff_dim": 96,
        "block_multiple_of": 32,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
    },
    "glm4_moe": EXPERTS | {"n_shared_experts": 1, "first_k_dense_replace": 1, "partial_rotary_factor": 0.5},
    "deepseek_v3": EXPERTS | LATENT | {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid"},
    "gemma4_text": EXPERTS
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 32, "rope_theta": None, "vocab_size": 257}
    | {
        "rope_parameters": {
            "full_attention": PROPORTIONAL,
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        }
    },
    "granitemoehybrid": {"shared_intermediate_size": 64, "mamba_expand": 2, "mamba_d_head": 96, "mamba_d_conv": 4},
    "qwen3_next": DELTA_NET
    | EXPERTS
    | {"shared_expert_intermediate_size": 64, "partial_rotary_factor": 0.25, "mlp_only_layers": []},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M*EME"},
    "nemotron_h/dense": NEMOTRON
    | {
        "hybrid_override_pattern": "M*-M-",
        "num_experts_per_tok": None,
        "n_routed_experts": None,
        "moe_latent_size": None,
    },
    "minimax_m2": {"rotary_dim": 16},
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared", "full"]},
    "deepseek_v4": EXPERTS
    | {"q_lora_rank": 32, "o_lora_rank": 32, "index_head_dim": 32, "compress_rate_hca": 128, "edit": pack_experts}
    | {"n_routed_experts": 2, "n_shared_experts": 1, "routed_scaling_factor": 1.3, "norm_topk_prob": True}
    | {"hc_sinkhorn_iters": 7, "hc_eps": 1e-5, "intermediate_size": 32, "scoring_func": "sqrtsoftplus"},
    "kimi_linear": EXPERTS
    | LATENT
    | {"q_lora_rank": None, "num_shared_experts": 1, "first_k_dense_replace": 1}
    | {"moe_router_activation_func": "sigmoid"}
    | {"linear_attn_config": {"full_attn_layers": [2], "num_heads": 6, "head_dim": 32, "short_conv_kernel_size": 3}},
    "grok-1": {"attn_logit_softcapping": 3.0, "num_local_experts": 4},
    "hy_v3": EXPERTS | {"mlp_bias": False, "router_scaling_factor": 1.7},
    "step3p5": EXPERTS
    | {"rope_theta": [5000.0, 100.0], "num_attention_groups": 2, "share_expert_dim": 64, "norm_expert_weight": True},
}
# The converter knows a tokenizer by a checksum, so it is told what the tests' own is.
CONVERT = """
import json, pathlib, re, sys, traceback
import conversion, gguf
from conversion.base import ModelBase, TextModel, ModelType, get_model_architecture
TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
# It takes Grok-1 only under xAI's own names.
GROK = {
    "model.layers": "transformer.decoder_layer", "model.norm": "transformer.rms_norm", "scale": "weight",
    "pre_attn_norm": "rms_norm", "post_attn_norm": "rms_norm_1", "pre_moe_norm": "rms_norm_2",
    "post_moe_norm": "rms_norm_3", "attn": "multi_head_attention", "q_proj": "query", "k_proj": "key",
    "v_proj": "value", "o_proj": "linear", "moe_block.gate": "router", "moe_block.experts": "moe",
}
def as_xai(name):
    return re.sub("|".join(GROK), lambda match: GROK[match[0]], name)
for folder in map(pathlib.Path, sys.argv[1:]):
    for kind in ("ALL_F32", "MOSTLY_Q8_0"):
        try:
            config = ModelBase.load_hparams(folder, False)
            config |= {"architectures": ["GrokForCausalLM"]} if folder.name == "grok-1" else {}
            own = conversion.get_model_class(get_model_architecture(config, ModelType.TEXT))
            own.set_vocab, own.no_mtp = TextModel._set_vocab_gpt2, True
            # transformers would give a dense model the keys of experts, and Step others than it is published with.
            stated = json.loads((folder / "config.json").read_text()) if folder.name in ("dense", "step3p5") else None
            model = own(folder, gguf.LlamaFileType[kind], folder / f"{kind}.gguf", eager=True, hparams=stated)
            if folder.name == "grok-1":
                model.model_tensors = {as_xai(name): each for name, each in model.model_tensors.items()}
            count = model.find_hparam(["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"], True)
            if count and kind != "ALL_F32":  # All experts and keys are chosen, or rounding would change which.
                model.hparams |= dict.fromkeys(["num_experts_per_tok", "top_k_experts", "moe_top_k"], count)
                model.hparams |= {"index_topk": 512}
                model.hparams |= {"topk_group": config["n_group"]} if "n_group" in config else {}
            model.write()
        except Exception:
            (folder / "error").write_text(traceback.format_exc())
"""


@pytest.mark.parametrize("name", [*VOCABULARIES.split(), "bert-bge"])
def test_a_real_vocabulary(tmp_path, name):
    file = SOURCE / f"models/ggml-vocab-{name}.gguf"
    for own, text in tokenizer_files(read_header(file).keys).items():
        (tmp_path / own).write_text(text)
    tokenizer = load_tokenizer(tmp_path, None)
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    decoded = [tokenizer.decode(ids) for ids in expected]
    if name == "bert-bge":  # WordPiece loses case, accents and spacing.
        assert decoded[texts.index("Hello, world!")] == "hello , world !"
    else:
        assert decoded == texts


def test_gemma_4_stops_where_a_tool_answers():
    keys = read_header(SOURCE / "models/ggml-vocab-gemma-4.gguf").keys
    ends = json.loads(tokenizer_files(keys)["generation_config.json"])["eos_token_id"]
    assert {keys.values["tokenizer.ggml.tokens"][each] for each in ends} == {"<eos>", "<turn|>", "<|tool_response>"}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for family, changes in MODELS.items():
        folder = tiny.write_model(root / family, family.partition("/")[0], **WIDE | changes)
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps({k: v for k, v in config.items() if v is not None or k == "sliding_window"})
        )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(SOURCE), str(SOURCE / "gguf-py"), *sys.path])}
    subprocess.run(
        [sys.executable, "-B", "-c", CONVERT, *(root / each for each in MODELS)], env=environment, check=True
    )
    return root


@pytest.mark.parametrize("family", MODELS)
def test_a_converted_family_gives_the_logits_of_its_source(converted, family, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(converted))
    folder, ids = converted / family, [each % 257 for each in tiny.tokens(150)]
    assert not (folder / "error").exists(), (folder / "error").read_text()
    source, whole, rounded = (
        LLM(folder / each, quant="none", dtype="float32").logits(ids)
        for each in ("", "ALL_F32.gguf", "MOSTLY_Q8_0.gguf")
    )
    torch.testing.assert_close(whole, source, atol=2e-4, rtol=0)
    native, as_int8 = (LLM(folder / "MOSTLY_Q8_0.gguf", quant=each).logits(ids) - rounded for each in ("auto", "int8"))
    assert native.norm() < 0.8 * as_int8.norm()
    assert "not acted on" not in caplog.text
    assert "int8" not in caplog.text


def test_every_architecture_is_among_them(converted):
    files = converted.rglob("ALL_F32.gguf")
    assert {read_header(file).keys.text("general.architecture") for file in files} == set(ARCHITECTURES) - {
        "bert"
    }  # See test_gguf_encoders.py.
