"""Step 3.5 and 3.7: sliding layers with more heads than the full ones, a gate for each head, and clamped experts."""

import re
from dataclasses import replace

from treadle.backends.operands import Activation, Gate
from treadle.config.json_file import Config
from treadle.model.families import experts, keys, llama
from treadle.model.layers.attention import Attention
from treadle.model.layers.kind import FeedForward
from treadle.model.rope import rope_of_layer_type, rope_settings
from treadle.model.spec import Spec
from treadle_common.errors import UserError

_SPELLINGS = {
    "num_key_value_heads": "num_attention_groups",
    "n_routed_experts": "moe_num_experts",
    "num_experts_per_tok": "moe_top_k",
    "share_expert_dim": "share_expert_dims",
    "routed_scaling_factor": "moe_router_scaling_factor",
}


def step3(config: Config) -> Spec:
    config = config.with_defaults(head_dim=128, rms_norm_eps=1e-5, max_position_embeddings=128000)
    config, count = keys.respelt(config, **_SPELLINGS), config.size("num_hidden_layers")
    # The lists go on into the MTP layers, which are not read.
    config = config.with_values(**{key: config.items(key, str)[:count] for key in ("layer_types", "mlp_layer_types")})
    keys.only(config, gating=True, use_head_wise_attn_gate=True, zero_centered=True, sink=False, use_rope_layers=[])
    keys.only(config, moe_router_activation="sigmoid", use_moe_router_bias=True, norm_expert_weight=True)
    keys.only(config, yarn_only_types=[keys.FULL])
    return llama.decoder(
        config,
        lambda name, i: llama.layer(config, name, _attention(config, name, i), _mlp(config, name, i), offset=1),
        offset=1,
    )


def _attention(config: Config, layer: str, index: int) -> Attention:
    kind, name = keys.layer_type(config, index, [keys.SLIDING, keys.FULL], keys.FULL), f"{layer}.self_attn"
    heads, dim = config.size("num_attention_heads"), llama.head_dim(config)
    if kind == keys.SLIDING:
        other = config.section("attention_other_setting")
        keys.only(other, head_dim=dim, num_attention_groups=config.size("num_key_value_heads", heads))
        heads = config.size("num_sliding_attention_heads", other.size("num_attention_heads", heads))
    config = keys.of_layer(config.with_values(num_attention_heads=heads), index, "num_attention_heads")
    if not (settings := config.section("rope_parameters").section(kind)).values:
        settings = rope_settings(config).with_values(rope_theta=None) if kind == keys.FULL else settings
        settings = settings.with_values(partial_rotary_factor=_listed(config, "partial_rotary_factors", index, 1))
    attention = llama.attention(
        config,
        name,
        score_scale=config.size("query_pre_attn_scalar", dim) ** -0.5,
        window=config.size("sliding_window") if kind == keys.SLIDING else 0,
        rope=rope_of_layer_type(config, settings, _listed(config, "rope_theta", index, 1e4), dim, partial=True),
        norms=llama.head_norms(config, name, offset=1),
    )
    return replace(attention, gates=llama.matrix(f"{name}.g_proj", attention.heads.queries, attention.qkv.inputs))


def _mlp(config: Config, layer: str, index: int) -> FeedForward:
    def gate(key: str) -> Gate | Activation:
        return Activation("swiglu_clamped_after", limit) if (limit := _listed(config, key, index, 0)) else "silu"

    bias, dense_gate = config.switch("mlp_bias", False), gate("swiglu_limits_shared")
    is_listed = _listed(config, "moe_layer_freq", index, int(index >= 3))
    if "moe_layers_enum" in config:
        is_listed = str(index) in re.findall(r"\d+", str(config.values["moe_layers_enum"]))
    if not experts.is_sparse(config.with_values(first_k_dense_replace=0 if is_listed else index + 1), index):
        return llama.feed_forward(config, [f"{layer}.mlp"], gate=dense_gate, bias=bias)
    names, inner = experts.names(config, f"{layer}.mlp"), config.size("share_expert_dim")
    routed = llama.feed_forward(config, names, inner=config.size("moe_intermediate_size"), gate=gate("swiglu_limits"))
    shared = llama.feed_forward(config, [f"{layer}.share_expert"], inner=inner, gate=dense_gate, bias=bias)
    return experts.sigmoid_mixture(config, f"{layer}.moe.gate", routed, shared, f"{layer}.moe.router_bias")


def _listed(config: Config, key: str, index: int, default: float) -> float:
    """A number for all layers, or one for each."""
    if not isinstance(values := config.values.get(key), list):
        return config.number(key, default)
    if index >= len(values):
        raise UserError(f"{config.where}: {key} must have a number for each layer")
    return config.with_values(**{key: values[index]}).number(key, default)
