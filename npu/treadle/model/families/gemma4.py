"""Gemma 4: wider global heads, late layers that read earlier ones' caches, per-layer embeddings, perhaps experts."""

from dataclasses import replace

from treadle.config.json_file import Config
from treadle.model.families import experts, gemma, keys, llama
from treadle.model.layers.attention import Attention, SharedAttention
from treadle.model.layers.dense import Dense
from treadle.model.layers.per_layer_inputs import LayerEnd, OwnInput, PerLayerInputs
from treadle.model.layers.side_mixture import NormedSum
from treadle.model.parameters import MatrixSpec, NormSpec, VectorSpec
from treadle.model.rope import rope_of_layer_type
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError

_ROPES = {keys.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}
_DEFAULTS = {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "hidden_size_per_layer_input": 256}


def gemma4(config: Config) -> Spec:
    config = keys.respelt(gemma.with_defaults(config, **_DEFAULTS), num_experts_per_tok="top_k_experts")
    keys.only(config, use_bidirectional_attention="vision", rope_scaling=None)  # Text alone is then causal.
    count, narrow = config.size("num_hidden_layers", most=1024), config.size("hidden_size_per_layer_input", 0, least=0)
    first_shared = count - config.size("num_kv_shared_layers", 0, least=0, most=count - 1)
    kinds = [*(gemma.layer_type(config, index, 6) for index in range(count - 1)), keys.FULL]
    config = config.with_values(layer_types=kinds)
    heads = [_attention(config, "", index).heads for index in range(count)]
    if not set(heads[:first_shared]).issuperset(heads):
        raise UserError(f"{config.where}: num_kv_shared_layers leaves a kind of layer with no cache to read")

    def make_layer(name: str, index: int) -> Layer:
        attention, is_shared = _attention(config, f"{name}.self_attn", index), index >= first_shared
        inner = config.size("intermediate_size") * (1 + (is_shared and config.switch("use_double_wide_mlp", False)))
        mlp = llama.feed_forward(config, [f"{name}.mlp"], inner=inner, gate="gelu")
        layer = gemma.layer(config, name, _shared(attention) if is_shared else attention, mlp, offset=0)
        if config.switch("enable_moe_block", False):
            layer = replace(layer, feed_forward_norm=None, feed_forward=_with_experts(config, name, mlp))
        own_input = _own_input(config, name, index, narrow) if narrow else None
        return replace(layer, epilogue=LayerEnd(own_input=own_input, scale=VectorSpec(f"{name}.layer_scalar", (1,))))

    spec = gemma.decoder(config, make_layer, offset=0)
    if not narrow:
        return spec
    rows, wide = config.size("vocab_size_per_layer_input", 262144, least=spec.vocabulary), count * narrow
    inputs = PerLayerInputs(
        table=replace(llama.matrix("model.embed_tokens_per_layer", rows, wide), role="embedding"),
        projection=llama.matrix("model.per_layer_model_projection", wide, spec.width, scale=spec.width**-0.5),
        norm=llama.norm(config, "model.per_layer_projection_norm.weight", narrow),
    )
    return replace(spec, prologue=inputs)


def _attention(config: Config, name: str, index: int) -> Attention:
    kind = config.items("layer_types", str)[index]
    keys_are_values = kind == keys.FULL and config.switch("attention_k_eq_v", False)
    if "per_layer_config" in config:
        config = keys.of_layer(config, index, "head_dim", "num_key_value_heads")
    elif kind == keys.FULL:
        config = config.with_values(head_dim=config.size("global_head_dim", 512))
        config = keys.respelt(config, num_key_value_heads="num_global_key_value_heads") if keys_are_values else config
    ropes = gemma.ropes_by_kind(config if "rope_parameters" in config else config.with_values(rope_parameters=_ROPES))
    plain = llama.attention(
        config,
        name,
        score_scale=1.0,
        window=config.size("sliding_window") if kind == keys.SLIDING else 0,
        rope=rope_of_layer_type(config, ropes.section(kind), 1e4, llama.head_dim(config)),
        norms=llama.head_norms(config, name),
    )
    query, key, value = plain.qkv.stack[0]
    qkv = MatrixSpec([[query, key, key if keys_are_values else value]])
    return replace(plain, qkv=qkv, value_norm_eps=config.number("rms_norm_eps", 1e-6))


def _shared(own: Attention) -> SharedAttention:
    assert own.head_norms
    query = MatrixSpec([[own.qkv.first]])
    return SharedAttention(heads=own.heads, rope=own.rope, query=query, head_norm=own.head_norms[0], output=own.output)


def _with_experts(config: Config, name: str, dense: Dense) -> NormedSum:
    def norm(part: str) -> NormSpec:
        return llama.norm(config, f"{name}.{part}.weight")

    names, inner = experts.names(config, name), config.size("moe_intermediate_size")
    routed = llama.feed_forward(config, names, inner=inner, gate="gelu")
    router_norm = replace(llama.norm(config, f"{name}.router.scale"), scale=dense.up.inputs**-0.5)
    mixture = replace(
        experts.mixture(config, f"{name}.router.proj", routed, normalize=True),
        expert_scales=VectorSpec(f"{name}.router.per_expert_scale", (len(names),)),
        input_norms=(router_norm, norm("pre_feedforward_layernorm_2")),
    )
    return NormedSum(
        dense=dense,
        mixture=mixture,
        dense_norms=(norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm_1")),
        mixture_output_norm=norm("post_feedforward_layernorm_2"),
    )


def _own_input(config: Config, name: str, index: int, narrow: int) -> OwnInput:
    hidden = config.size("hidden_size")
    return OwnInput(
        index=index,
        gate=llama.matrix(f"{name}.per_layer_input_gate", narrow, hidden),
        projection=llama.matrix(f"{name}.per_layer_projection", hidden, narrow),
        norm=llama.norm(config, f"{name}.post_per_layer_input_norm.weight"),
    )
