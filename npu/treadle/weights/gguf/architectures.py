"""From a GGUF file's keys to the config.json that it was converted from."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from treadle.config.json_file import Config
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
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _llama(keys: Keys) -> Values:
    return (
        {"model_type": "mixtral", "rms_norm_eps": keys.number(_COMMON["rms_norm_eps"])}
        if keys.get("expert_count")
        else {}
    )


def _windows(keys: Keys, period: int) -> Values:
    """The last layer of each period sees everything."""
    window, pattern = keys.size("attention.sliding_window", 0, least=0), keys.get("attention.sliding_window_pattern")
    if not isinstance(pattern, list):
        period = keys.size("attention.sliding_window_pattern", period)
        pattern = [(index + 1) % period for index in range(keys.layers)]
    return {"sliding_window": window, "layer_types": [_SLIDING if each and window else _FULL for each in pattern]}


def _gemma(keys: Keys, period: int, layers_of_27b: int) -> Values:
    """No key has the scores' scale, which differs in the largest model."""
    by_width = keys.size("embedding_length") // keys.size("attention.head_count")
    return _windows(keys, period) | {
        "query_pre_attn_scalar": by_width if keys.layers == layers_of_27b else keys.head_dim
    }


def _smollm3(keys: Keys) -> Values:
    stated = keys.get("attention.rope_pattern")
    return {"no_rope_layers": [int(bool(each)) for each in stated]} if isinstance(stated, list) else {}


def _hybrid(keys: Keys, other: str) -> Values:
    """A layer with no key-value heads is of the `other` type."""
    heads = keys.of_layers("attention.head_count_kv")
    return {"layer_types": [_FULL if each else other for each in heads], "num_key_value_heads": max(heads)}


def _granite(keys: Keys) -> Values:
    if keys.get("rope.scaling.finetuned") is False:
        raise keys.refuse("rope.scaling.finetuned is false, and only Granite's hybrids run without RoPE")
    return {}


def _granite_hybrid(keys: Keys) -> Values:
    return (
        _hybrid(keys, _LINEAR)
        | _mamba(keys)
        | {
            "num_local_experts": keys.size("expert_count", 0, least=0),
            "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        }
    )


def _mamba(keys: Keys) -> Values:
    return {
        "mamba_d_head": keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank"),
        "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
        "mamba_proj_bias": keys.has("ssm_in.bias"),
    }


def _nemotron(keys: Keys) -> Values:
    """A layer is one block. Attention has no RoPE, so the order of a head's rows does not matter."""
    values, inner = _hybrid(keys, _LINEAR), keys.of_layers("feed_forward_length")
    keys.unread.discard("attention.layer_norm_epsilon")
    network = "moe" if keys.get("expert_count") else "mlp"
    kinds = [network if size else kind for kind, size in zip(values["layer_types"], inner, strict=False)]
    return (
        values
        | _mamba(keys)
        | _sigmoid_experts(keys)
        | {"layer_types": kinds[: keys.layers], "intermediate_size": max(inner)}
    )


def _gemma4(keys: Keys) -> Values:
    values, heads, inner = (
        _windows(keys, 6),
        keys.of_layers("attention.head_count_kv"),
        keys.of_layers("feed_forward_length"),
    )
    if _FULL not in values["layer_types"]:
        raise keys.refuse("attention.sliding_window_pattern has no layer that sees everything")
    first_full, factors = values["layer_types"].index(_FULL), keys.factors("rope_freqs.weight")
    keys.unread -= {"attention.value_length_swa", "rope.dimension_count_swa"}
    # The pairs that stand still are stored as slowed without end.
    full = {"rope_type": "proportional", "partial_rotary_factor": factors.count(1) / len(factors)}
    return values | {
        "global_head_dim": keys.head_dim,
        "head_dim": keys.size("attention.key_length_swa"),
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[-1],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.tensors,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "enable_moe_block": keys.has("ffn_gate_inp.weight"),
        "vocab_size_per_layer_input": keys.tensors.get(
            "per_layer_token_embd.weight", keys.tensors["token_embd.weight"]
        ).shape[0],
        "rope_scaling": None,
        "partial_rotary_factor": None,
        "rope_parameters": {
            _FULL: full | {"rope_theta": keys.number("rope.freq_base")},
            _SLIDING: {"rope_theta": keys.number("rope.freq_base_swa", 1e4)},
        },
    }


def _deepseek(keys: Keys) -> Values:
    """Older files hold `kv_b_proj` whole, and have the heads' sizes under the usual keys."""
    rotary, values = keys.size("rope.dimension_count"), rope_settings(keys)
    if "mscale_all_dim" in (scaling := values["rope_scaling"]):  # This architecture stores a tenth of it.
        scaling["mscale"] = scaling["mscale_all_dim"] = 10 * scaling["mscale_all_dim"]
    return (
        _sigmoid_experts(keys)
        | values
        | {
            "partial_rotary_factor": None,
            "qk_rope_head_dim": rotary,
            "qk_nope_head_dim": keys.size("attention.key_length_mla", keys.head_dim) - rotary,
            "v_head_dim": keys.size("attention.value_length_mla", keys.size("attention.value_length")),
        }
    )


def _lfm2(keys: Keys) -> Values:
    return _hybrid(keys, "conv") | {
        "norm_eps": keys.number(_COMMON["rms_norm_eps"]),
        "block_auto_adjust_ff_dim": False,
        "conv_bias": keys.has("shortconv.conv.bias"),
    }


def _qwen35(keys: Keys) -> Values:
    values: Values = {"linear_value_head_dim": keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank")}
    if isinstance(stated := keys.get("attention.recurrent_layers"), list):
        values["layer_types"] = [_LINEAR if each else _FULL for each in stated[: keys.layers]]
    return values


def _sigmoid_experts(keys: Keys) -> Values:
    if keys.get("expert_gating_func", 2) != 2:
        raise keys.refuse("expert_gating_func must be 2, the sigmoid")
    return {
        "use_qk_norm": keys.has("attn_q_norm.weight"),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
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
    "deepseek2": Architecture("deepseek_v3", _SHARED | _LATENT, _deepseek),
    "gemma2": Architecture("gemma2", _CAPS, lambda keys: _gemma(keys, 2, 46), shifts_norms=True),
    "gemma3": Architecture(
        "gemma3_text",
        _CAPS | {"rope_local_base_freq": "rope.freq_base_swa"},
        lambda keys: _gemma(keys, 6, 62),
        shifts_norms=True,
    ),
    "gemma4": Architecture("gemma4_text", _CAPS | _GEMMA4, _gemma4),
    "glm4moe": Architecture("glm4_moe", _SHARED, _sigmoid_experts),
    "gpt-oss": Architecture("gpt_oss", {}, lambda keys: _windows(keys, 2)),
    "gpt2": Architecture("gpt2", _GPT2),
    "granite": Architecture("granite", _GRANITE, _granite, pairs_rope=True),
    "granitehybrid": Architecture("granitemoehybrid", _GRANITE | _MAMBA, _granite_hybrid, pairs_rope=True),
    "granitemoe": Architecture("granitemoe", _GRANITE, _granite, pairs_rope=True),
    "lfm2": Architecture("lfm2", {"conv_L_cache": "shortconv.l_cache"}, _lfm2),
    "llama": Architecture("llama", {}, _llama, pairs_rope=True),
    "minimax-m2": Architecture(
        "minimax_m2", {}, lambda keys: _sigmoid_experts(keys) | {"use_qk_norm": True, "norm_topk_prob": True}
    ),
    "mistral3": Architecture("llama", pairs_rope=True),
    "nemotron_h": Architecture("nemotron_h", _NEMOTRON, _nemotron),
    "nemotron_h_moe": Architecture("nemotron_h", _NEMOTRON, _nemotron),
    "phi3": Architecture("phi3", {"sliding_window": "attention.sliding_window"}),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _QWEN35, _qwen35, shifts_norms=True, tiles_heads=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _QWEN35, _qwen35, shifts_norms=True, tiles_heads=True),
    "qwen3moe": Architecture("qwen3_moe", {}, lambda keys: {"norm_topk_prob": True}),
    "qwen3next": Architecture("qwen3_next", _QWEN35, _qwen35, shifts_norms=True),
    "smollm3": Architecture("smollm3", {}, _smollm3, pairs_rope=True),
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
