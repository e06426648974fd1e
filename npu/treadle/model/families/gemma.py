"""Gemma 3: local layers with a window and global ones without, each kind with its own RoPE, and four norms a layer."""

import dataclasses

from treadle.config.json_file import Config
from treadle.model.families import llama
from treadle.model.parameters import NormSpec
from treadle.model.rope import Rope, read_rope
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError

_LOCAL, _GLOBAL = llama.SLIDING, llama.FULL
# The larger models' files state only what differs from these.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
}


def gemma3(config: Config) -> Spec:
    # Some files carry a `hidden_act` too, which Gemma does not read.
    config = config.with_defaults(**_DEFAULTS).with_values(hidden_act=None)
    config.choice("hidden_activation", ["gelu_pytorch_tanh"])
    if config.switch("use_bidirectional_attention", False) or config.number("attn_logit_softcapping", 0):
        raise UserError(
            f"{config.where}: Treadle runs Gemma 3 with neither use_bidirectional_attention nor attn_logit_softcapping"
        )
    by_kind = config.section("rope_parameters")
    if others := [key for key in by_kind if key not in (_LOCAL, _GLOBAL)]:
        raise UserError(f"{by_kind.where}: {others[0]} must stand under {_LOCAL} or {_GLOBAL}")
    local, scaled = by_kind.section(_LOCAL), by_kind.section(_GLOBAL)
    ropes = {
        _LOCAL: _rope(config, local, config.number("rope_local_base_freq", 1e4)),
        _GLOBAL: _rope(config, config.section("rope_scaling").over(scaled), config.number("rope_theta", 1e6)),
    }

    def make_layer(name: str, index: int) -> Layer:
        def norm(part: str) -> NormSpec:
            return llama.norm(config, f"{name}.{part}_layernorm.weight", offset=1)

        usual = _LOCAL if (index + 1) % config.size("sliding_window_pattern", 6) else _GLOBAL
        kind = llama.layer_type(config, index, list(ropes), usual)
        attention = llama.attention(
            config,
            f"{name}.self_attn",
            score_scale=config.size("query_pre_attn_scalar") ** -0.5,
            window=config.size("sliding_window") if kind == _LOCAL else 0,
            rope=ropes[kind],
            norms=llama.head_norms(config, f"{name}.self_attn", offset=1),
        )
        return Layer(
            mixer_norm=norm("input"),
            mixer=attention,
            feed_forward_norm=norm("pre_feedforward"),
            feed_forward=llama.feed_forward(config, [f"{name}.mlp"], gate="gelu"),
            output_norms=(norm("post_attention"), norm("post_feedforward")),
        )

    spec = llama.decoder(config, make_layer, offset=1)
    return dataclasses.replace(
        spec, embedding_scale=spec.width**0.5, logit_cap=config.number("final_logit_softcapping", 0)
    )


def _rope(config: Config, settings: Config, theta: float) -> Rope:
    own = config.with_values(rope_scaling=None, rope_parameters=settings.values, rope_theta=theta)
    return read_rope(own.with_values(original_max_position_embeddings=None), llama.head_dim(config))
