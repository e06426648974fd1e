"""The settings of config.json that are no key of a GGUF file, but follow from several keys or from its tensors."""

import math

from treadle.weights.gguf.keys import Keys, Values, rope_settings

_EPS = "attention.layer_norm_rms_epsilon"
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


def llama(keys: Keys) -> Values:
    return {"model_type": "mixtral", "rms_norm_eps": keys.number(_EPS)} if keys.get("expert_count") else {}


def pooling(keys: Keys) -> Values:
    """With none stated, or with a reranker's, the tensors say what the model is."""
    mode = {1: "mean", 2: "cls", 3: "lasttoken"}.get(keys.size("pooling_type", 0, least=0, most=4))
    return {"pooling_mode": mode} if mode else {}


def bert(keys: Keys) -> Values:
    """RoBERTa is written as BERT, without its unused positions."""
    if not (types := keys.tensors.get("token_types.weight")):
        raise keys.refuse("there is no tensor token_types.weight")
    values = pooling(keys) | {"type_vocab_size": math.prod(types.shape[:-1])}
    keys.unread.discard("classifier.output_labels")
    if not (classifier := keys.tensors.get("cls.output.weight") or keys.tensors.get("cls.weight")):
        return values
    if not (keys.has("cls.weight") and keys.has("cls.output.weight")):
        raise keys.refuse(
            "the converter has left out this reranker's pooler, which its scores need; use its safetensors"
        )
    labels = math.prod(classifier.shape[:-1])
    return values | {"architectures": ["BertForSequenceClassification"], "num_labels": labels, "pooling_mode": None}


def windows(keys: Keys, period: int) -> Values:
    """The last layer of each period sees everything."""
    window, pattern = keys.size("attention.sliding_window", 0, least=0), keys.get("attention.sliding_window_pattern")
    if not isinstance(pattern, list):
        period = keys.size("attention.sliding_window_pattern", period)
        pattern = [(index + 1) % period for index in range(keys.layers)]
    if len(pattern) < max(keys.layers, 1):
        raise keys.refuse("attention.sliding_window_pattern must have a value for each layer")
    return {"sliding_window": window, "layer_types": [_SLIDING if each and window else _FULL for each in pattern]}


def gemma(keys: Keys, period: int, layers_of_27b: int) -> Values:
    """No key has the scores' scale, which differs in the largest model."""
    by_width = keys.size("embedding_length") // keys.size("attention.head_count")
    return windows(keys, period) | {
        "query_pre_attn_scalar": by_width if keys.layers == layers_of_27b else keys.head_dim
    }


def smollm3(keys: Keys) -> Values:
    stated = keys.get("attention.rope_pattern")
    return {"no_rope_layers": [int(bool(each)) for each in stated]} if isinstance(stated, list) else {}


def _hybrid(keys: Keys, other: str) -> Values:
    """A layer with no key-value heads is of the `other` type."""
    heads = keys.of_layers("attention.head_count_kv")
    return {"layer_types": [_FULL if each else other for each in heads], "num_key_value_heads": max(heads)}


def granite(keys: Keys) -> Values:
    if keys.get("rope.scaling.finetuned") is False:
        raise keys.refuse("rope.scaling.finetuned is false, and only Granite's hybrids run without RoPE")
    return {}


def granite_hybrid(keys: Keys) -> Values:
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


def nemotron(keys: Keys) -> Values:
    """A layer is one block. Attention has no RoPE, so the order of a head's rows does not matter."""
    values, inner = _hybrid(keys, _LINEAR), keys.of_layers("feed_forward_length")
    keys.unread.discard("attention.layer_norm_epsilon")
    network = "moe" if keys.get("expert_count") else "mlp"
    kinds = [network if size else kind for kind, size in zip(values["layer_types"], inner, strict=False)]
    return (
        values
        | _mamba(keys)
        | sigmoid_experts(keys)
        | {"layer_types": kinds[: keys.layers], "intermediate_size": max(inner)}
    )


def gemma4(keys: Keys) -> Values:
    values, heads, inner = (
        windows(keys, 6),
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


def deepseek(keys: Keys) -> Values:
    """Older files hold `kv_b_proj` whole, and have the heads' sizes under the usual keys."""
    rotary, values = keys.size("rope.dimension_count"), rope_settings(keys)
    if "mscale_all_dim" in (scaling := values["rope_scaling"]):  # This architecture stores a tenth of it.
        scaling["mscale"] = scaling["mscale_all_dim"] = 10 * scaling["mscale_all_dim"]
    return (
        sigmoid_experts(keys)
        | values
        | {
            "partial_rotary_factor": None,
            "qk_rope_head_dim": rotary,
            "qk_nope_head_dim": keys.size("attention.key_length_mla", keys.head_dim) - rotary,
            "v_head_dim": keys.size("attention.value_length_mla", keys.size("attention.value_length")),
        }
    )


def glm_dsa(keys: Keys) -> Values:
    """GLM-5.2's first files do not say which layers share an indexer. Only its long context tells it from GLM-5."""
    if isinstance(stated := keys.get("attention.indexer.types"), list):
        return deepseek(keys) | {"indexer_types": ["full" if each else "shared" for each in stated[: keys.layers]]}
    shares = keys.size("context_length") >= 1 << 20
    return deepseek(keys) | ({"index_topk_freq": 4, "index_skip_topk_offset": 3} if shares else {})


def deepseek4(keys: Keys) -> Values:
    limits = keys.numbers("swiglu_clamp_exp")
    if len({*limits, *keys.numbers("swiglu_clamp_shexp")}) != 1:
        raise keys.refuse("swiglu_clamp_exp and swiglu_clamp_shexp must have one limit for all layers")
    if keys.get("expert_gating_func", 4) != 4:
        raise keys.refuse("expert_gating_func must be 4, the root of the softplus")
    keys.unread.discard("embedding_length_out")
    return {"swiglu_limit": max(limits, default=None), "intermediate_size": keys.size("expert_feed_forward_length")}


def kimi_linear(keys: Keys) -> Values:
    delta = {"head_dim": keys.size("kda.head_dim"), "short_conv_kernel_size": keys.size("ssm.conv_kernel")}
    delta["num_heads"] = keys.size("attention.head_count")
    own = {"linear_attn_config": delta, "rope_scaling": None, "norm_topk_prob": True}
    return deepseek(keys) | _hybrid(keys, _LINEAR) | own


def grok(keys: Keys) -> Values:
    keys.unread.discard("router_logit_softcapping")  # The converter always writes one, and nothing applies it.
    if keys.number("final_logit_softcapping", 0):
        raise keys.refuse("it has a final_logit_softcapping, which Grok-1 has not")
    return {  # The first files leave the four out.
        "max_attn_value": keys.number("attn_logit_softcapping", 30),
        "attn_output_multiplier": keys.number("attention.output_scale", 128**-0.5),
        "embedding_multiplier_scale": keys.number("embedding_scale", 6144**0.5),
        "output_multiplier_scale": keys.number("logit_scale", 3**-0.5),
    }


def hunyuan(keys: Keys) -> Values:
    shared = keys.size("expert_shared_feed_forward_length", 0, least=0) // keys.size("expert_feed_forward_length")
    values = sigmoid_experts(keys) | _sparse_layers(keys)
    return values | {"n_shared_experts": shared, "router_scaling_factor": values["routed_scaling_factor"]}


def step(keys: Keys) -> Values:
    """The layers that see everything turn half of each head, and only their RoPE is scaled."""
    values, full = windows(keys, 4), rope_settings(keys)["rope_scaling"]
    by_kind = set(zip(values["layer_types"], keys.of_layers("attention.head_count"), strict=False))
    if len(heads := dict(by_kind)) != len(by_kind) or len({*keys.of_layers("attention.head_count_kv")}) > 1:
        raise keys.refuse("layers of one kind must have as many heads, and all layers as many key-value heads")
    full |= {key: full[key][: keys.head_dim // 4] for key in ("short_factor", "long_factor") if key in full}
    theta = keys.number("rope.freq_base")
    keys.unread -= {"moe_every_n_layers", "leading_dense_block_count"}
    return (values | sigmoid_experts(keys) | _sparse_layers(keys)) | {
        "num_attention_heads": heads.get(_FULL, max(heads.values())),
        "num_sliding_attention_heads": heads.get(_SLIDING),
        "num_key_value_heads": keys.of_layers("attention.head_count_kv")[0],
        "norm_topk_prob": keys.get("expert_weights_norm", True),
        "rope_scaling": None,
        "rope_parameters": {
            _FULL: full | {"rope_theta": theta, "partial_rotary_factor": 0.5},
            _SLIDING: {"rope_theta": keys.number("rope.freq_base_swa", theta), "partial_rotary_factor": 1},
        },
    }


def _sparse_layers(keys: Keys) -> Values:
    has_router = (f"blk.{index}.ffn_gate_inp.weight" in keys.tensors for index in range(keys.layers))
    return {"mlp_layer_types": ["sparse" if each else "dense" for each in has_router]}


def lfm2(keys: Keys) -> Values:
    return _hybrid(keys, "conv") | {
        "norm_eps": keys.number(_EPS),
        "block_auto_adjust_ff_dim": False,
        "conv_bias": keys.has("shortconv.conv.bias"),
    }


def qwen35(keys: Keys) -> Values:
    values: Values = {"linear_value_head_dim": keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank")}
    if isinstance(stated := keys.get("attention.recurrent_layers"), list):
        values["layer_types"] = [_LINEAR if each else _FULL for each in stated[: keys.layers]]
    return values


def sigmoid_experts(keys: Keys) -> Values:
    if keys.get("expert_gating_func", 2) != 2:
        raise keys.refuse("expert_gating_func must be 2, the sigmoid")
    return {
        "use_qk_norm": keys.has("attn_q_norm.weight"),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
    }
