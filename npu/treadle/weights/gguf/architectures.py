"""From a GGUF file's keys to the config.json that it was converted from."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from treadle.config.json_file import Config
from treadle.weights.gguf import derive
from treadle.weights.gguf.header import Header
from treadle.weights.gguf.keys import Keys, Values, rope_settings
from treadle_common.errors import UserError

# config.json's keys, and GGUF's after the architecture's name.
_COMMON = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "rope_theta": "rope.freq_base",
    "is_causal": "attention.causal",
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    keys: Mapping[str, str] = field(default_factory=dict)
    """As `_COMMON`."""
    derive: Callable[[Keys], Values] = lambda keys: {}
    pairs_rope: bool = False
    """Whether the converter has put side by side the two rows of a query or a key that turn together."""
    shifts_norms: bool = False
    """Whether it has added 1 to the norms' weights."""
    tiles_heads: bool = False
    """Whether it has reordered the value heads of linear attention."""


_GRANITE = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_CAPS = {key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")}
_QWEN35 = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "full_attention_interval": "full_attention_interval",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_SHARED = {"n_shared_experts": "expert_shared_count", "first_k_dense_replace": "leading_dense_block_count"}
_LATENT = {f"{part}_lora_rank": f"attention.{part}_lora_rank" for part in ("q", "kv")}
_INDEXER = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
_DEEPSEEK4 = {
    "q_lora_rank": "attention.q_lora_rank",
    "o_lora_rank": "attention.output_lora_rank",
    "o_groups": "attention.output_group_count",
    "sliding_window": "attention.sliding_window",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
    "num_hash_layers": "hash_layer_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
}
_STEP = {
    "share_expert_dim": "expert_shared_feed_forward_length",
    "swiglu_limits": "swiglu_clamp_exp",
    "swiglu_limits_shared": "swiglu_clamp_shexp",
}
_GEMMA4 = {
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_MAMBA = {
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
}
_NEMOTRON = (
    _MAMBA
    | _SHARED
    | {"moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length", "moe_latent_size": "moe_latent_size"}
)
_GPT2 = {"layer_norm_epsilon": "attention.layer_norm_epsilon", "n_inner": "feed_forward_length"}

ARCHITECTURES = {
    "bert": Architecture("bert", {"layer_norm_eps": "attention.layer_norm_epsilon"}, derive.bert),
    "deepseek2": Architecture("deepseek_v3", _SHARED | _LATENT, derive.deepseek),
    "deepseek32": Architecture("deepseek_v32", _SHARED | _LATENT | _INDEXER, derive.deepseek),
    "deepseek4": Architecture("deepseek_v4", _SHARED | _INDEXER | _DEEPSEEK4, derive.deepseek4),
    "gemma2": Architecture("gemma2", _CAPS, lambda keys: derive.gemma(keys, 2, 46), shifts_norms=True),
    "gemma3": Architecture(
        "gemma3_text",
        _CAPS | {"rope_local_base_freq": "rope.freq_base_swa"},
        lambda keys: derive.gemma(keys, 6, 62),
        shifts_norms=True,
    ),
    "gemma4": Architecture("gemma4_text", _CAPS | _GEMMA4, derive.gemma4),
    "glm-dsa": Architecture("glm_moe_dsa", _SHARED | _LATENT | _INDEXER, derive.glm_dsa),
    "glm4moe": Architecture("glm4_moe", _SHARED, derive.sigmoid_experts),
    "gpt-oss": Architecture("gpt_oss", {}, lambda keys: derive.windows(keys, 2)),
    "gpt2": Architecture("gpt2", _GPT2),
    "granite": Architecture("granite", _GRANITE, derive.granite, pairs_rope=True),
    "granitehybrid": Architecture("granitemoehybrid", _GRANITE | _MAMBA, derive.granite_hybrid, pairs_rope=True),
    "granitemoe": Architecture("granitemoe", _GRANITE, derive.granite, pairs_rope=True),
    "grok": Architecture("grok-1", {}, derive.grok),
    "hy_v3": Architecture("hy_v3", {}, derive.hunyuan),
    "kimi-linear": Architecture("kimi_linear", _SHARED | _LATENT, derive.kimi_linear),
    "lfm2": Architecture("lfm2", {"conv_L_cache": "shortconv.l_cache"}, derive.lfm2),
    "llama": Architecture("llama", {}, derive.llama, pairs_rope=True),
    "minimax-m2": Architecture(
        "minimax_m2", {}, lambda keys: derive.sigmoid_experts(keys) | {"use_qk_norm": True, "norm_topk_prob": True}
    ),
    "mistral3": Architecture("llama", pairs_rope=True),
    "nemotron_h": Architecture("nemotron_h", _NEMOTRON, derive.nemotron),
    "nemotron_h_moe": Architecture("nemotron_h", _NEMOTRON, derive.nemotron),
    "phi3": Architecture("phi3", {"sliding_window": "attention.sliding_window"}),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", {}, derive.pooling),
    "qwen35": Architecture("qwen3_5_text", _QWEN35, derive.qwen35, shifts_norms=True, tiles_heads=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _QWEN35, derive.qwen35, shifts_norms=True, tiles_heads=True),
    "qwen3moe": Architecture("qwen3_moe", {}, lambda keys: {"norm_topk_prob": True}),
    "qwen3next": Architecture("qwen3_next", _QWEN35, derive.qwen35, shifts_norms=True),
    "smollm3": Architecture("smollm3", {}, derive.smollm3, pairs_rope=True),
    "step35": Architecture("step3p5", _STEP, derive.step, shifts_norms=True),
}


def architecture_of(header: Header) -> str:
    if header.keys.text("general.type", "model") != "model":
        raise UserError(f"{header.path} is no model: its general.type is {header.keys.text('general.type')}")
    if (name := header.keys.text("general.architecture")) not in ARCHITECTURES:
        raise UserError(
            f"{header.path} has the architecture {name!r}, and of GGUF files Treadle reads {', '.join(ARCHITECTURES)}; "
            "try the model's safetensors"
        )
    return name


def read_config(header: Header, factors: Callable[[str], list[float]]) -> Config:
    architecture, tensors = ARCHITECTURES[name := architecture_of(header)], header.tensors
    if "token_embd.weight" not in tensors:
        raise UserError(f"{header.path} has no token_embd.weight; it may hold only a vocabulary")
    keys = Keys(header, name, factors)
    values: Values = keys.renamed({**_COMMON, **architecture.keys}) | {
        "model_type": architecture.model_type,
        "num_hidden_layers": keys.layers,
        "head_dim": keys.head_dim,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": keys.has("attn_q.bias") and name != "qwen2",
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }
    values.setdefault("rope_theta", 1e4)
    values |= rope_settings(keys) | architecture.derive(keys)
    if growth := keys.number("attention.temperature_scale", 0) if name == "mistral3" else 0:
        values["model_type"] = "ministral3"
        values["rope_scaling"] = {**values.get("rope_scaling", {}), "llama_4_scaling_beta": growth}
    if keys.unread:
        logging.getLogger("treadle").warning("not acted on in %s: %s", header.path, ", ".join(sorted(keys.unread)))
    return Config(values, str(header.path))
