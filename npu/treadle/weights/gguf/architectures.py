"""From a GGUF file's keys to the config.json that it was converted from."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.config.json_file import Config
from treadle.weights.gguf.header import Header
from treadle_common.errors import UserError

Values = dict[str, Any]
_MOST_LAYERS = 1024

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
_YARN = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
# They repeat what other keys or the tensors say, or change nothing for text.
_WITHOUT_EFFECT = ("vocab_size", "attention.value_length", "rope.dimension_sections", "rope.scaling.finetuned")
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


class Keys:
    """Those of the file's architecture. It remembers which were read."""

    def __init__(self, header: Header, name: str) -> None:
        own = {key.removeprefix(f"{name}."): v for key, v in header.keys.values.items() if key.startswith(f"{name}.")}
        self.tensors, self._own = header.tensors, Config(own, f"{header.path}: {name}")
        self.unread = {key for key, value in own.items() if value or value is False} - {*_WITHOUT_EFFECT}
        self.layers = self.size("block_count", most=_MOST_LAYERS) - self.size("nextn_predict_layers", 0, least=0)

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = 1 << 24) -> int:
        self.unread.discard(key)
        return self._own.size(key, default, least=least, most=most)

    def number(self, key: str, default: float | None = None) -> float:
        self.unread.discard(key)
        return self._own.number(key, default)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self._own.values.get(key, default)

    def renamed(self, names: Mapping[str, str]) -> Values:
        return {name: value for name, key in names.items() if (value := self.get(key)) is not None}

    def refuse(self, problem: str) -> UserError:
        return UserError(f"{self._own.where}: {problem}")

    @property
    def head_dim(self) -> int:
        return self.size("attention.key_length", self.size("embedding_length") // self.size("attention.head_count"))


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


def _lfm2(keys: Keys) -> Values:
    heads = keys.get("attention.head_count_kv")
    if not isinstance(heads, list) or len(set(heads) - {0}) != 1:
        raise keys.refuse("attention.head_count_kv must list one number of heads, or 0, for each layer")
    return {
        "layer_types": [_FULL if each else "conv" for each in heads],
        "num_key_value_heads": max(heads),
        "norm_eps": keys.number(_COMMON["rms_norm_eps"]),
        "block_auto_adjust_ff_dim": False,
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in keys.tensors),
    }


def _qwen35(keys: Keys) -> Values:
    values: Values = {"linear_value_head_dim": keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank")}
    if isinstance(stated := keys.get("attention.recurrent_layers"), list):
        values["layer_types"] = [_LINEAR if each else _FULL for each in stated[: keys.layers]]
    return values


def _sigmoid_experts(keys: Keys) -> Values:
    if keys.get("expert_gating_func", 2) != 2:
        raise keys.refuse("expert_gating_func must be 2, the sigmoid")
    return {"use_qk_norm": "blk.0.attn_q_norm.weight" in keys.tensors}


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
_GLM = {
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}
_GPT2 = {"layer_norm_epsilon": "attention.layer_norm_epsilon", "n_inner": "feed_forward_length"}

ARCHITECTURES = {
    "gemma2": Architecture("gemma2", _CAPS, lambda keys: _gemma(keys, 2, 46), shifts_norms=True),
    "gemma3": Architecture(
        "gemma3_text",
        _CAPS | {"rope_local_base_freq": "rope.freq_base_swa"},
        lambda keys: _gemma(keys, 6, 62),
        shifts_norms=True,
    ),
    "glm4moe": Architecture("glm4_moe", _GLM, _sigmoid_experts),
    "gpt-oss": Architecture("gpt_oss", {}, lambda keys: _windows(keys, 2)),
    "gpt2": Architecture("gpt2", _GPT2),
    "granite": Architecture("granite", _GRANITE, pairs_rope=True),
    "granitemoe": Architecture("granitemoe", _GRANITE, pairs_rope=True),
    "lfm2": Architecture("lfm2", {"conv_L_cache": "shortconv.l_cache"}, _lfm2),
    "llama": Architecture("llama", {}, _llama, pairs_rope=True),
    "minimax-m2": Architecture("minimax_m2", {}, _sigmoid_experts),
    "mistral3": Architecture("llama", pairs_rope=True),
    "phi3": Architecture("phi3", {"sliding_window": "attention.sliding_window"}),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _QWEN35, _qwen35, shifts_norms=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _QWEN35, _qwen35, shifts_norms=True),
    "qwen3moe": Architecture("qwen3_moe", {}, lambda keys: {"norm_topk_prob": True}),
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
    """`factors` reads a tensor of RoPE's."""
    architecture, tensors = ARCHITECTURES[name := architecture_of(header)], header.tensors
    if "token_embd.weight" not in tensors:
        raise UserError(f"{header.path} has no token_embd.weight; it may hold only a vocabulary")
    keys = Keys(header, name)
    values: Values = keys.renamed({**_COMMON, **architecture.keys}) | {
        "model_type": architecture.model_type,
        "num_hidden_layers": keys.layers,
        "head_dim": keys.head_dim,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(each.endswith("attn_q.bias") for each in tensors) and name != "qwen2",
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }
    values.setdefault("rope_theta", 1e4)
    values |= _rope(keys, factors) | architecture.derive(keys)
    if growth := keys.number("attention.temperature_scale", 0) if name == "mistral3" else 0:
        values["model_type"] = "ministral3"
        values["rope_scaling"] = {**values.get("rope_scaling", {}), "llama_4_scaling_beta": growth}
    if keys.unread:
        logging.getLogger("treadle").warning("not acted on in %s: %s", header.path, ", ".join(sorted(keys.unread)))
    return Config(values, str(header.path))


def _rope(keys: Keys, factors: Callable[[str], list[float]]) -> Values:
    turned, kind = keys.size("rope.dimension_count", keys.head_dim), keys.get("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1
    original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    scaling: Values = {"original_max_position_embeddings": original}
    # Half a dimension more, so that no rounding loses one.
    values: Values = {**scaling, "partial_rotary_factor": min((turned + 0.5) / keys.head_dim, 1)}
    if "rope_freqs.weight" in keys.tensors or "rope_factors_long.weight" in keys.tensors:
        # Llama 3's scaling is stored as a factor for each pair, which is LongRoPE with one list.
        is_one = "rope_freqs.weight" in keys.tensors
        scaling |= {"rope_type": "longrope", "attention_factor": keys.number("rope.scaling.attn_factor", 1)}
        for length in ("short", "long"):
            scaling[f"{length}_factor"] = factors("rope_freqs.weight" if is_one else f"rope_factors_{length}.weight")
    elif kind == "yarn":
        scaling |= {"rope_type": kind, "factor": factor, **keys.renamed(_YARN)}
        if strength := keys.number("rope.scaling.yarn_log_multiplier", 0):
            scaling |= {"mscale": 1, "mscale_all_dim": strength}
        # gpt-oss does not round the bounds of its blend, and its first files have no key that says so.
        scaling.setdefault("truncate", "blk.0.attn_sinks.weight" not in keys.tensors)
    else:
        scaling |= {"rope_type": "default"} if kind == "none" or factor == 1 else {"rope_type": kind, "factor": factor}
    return values | {"rope_scaling": scaling}
