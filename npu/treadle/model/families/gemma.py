"""Gemma 2 and 3: local layers with a window and global ones without, and four norms a layer.

Gemma 2 caps its scores. Gemma 3 norms each head instead, and has a RoPE for each kind of layer.
"""

from collections.abc import Callable
from dataclasses import replace

from treadle.config.json_file import Config
from treadle.model.families import keys, llama
from treadle.model.layers.attention import Attention
from treadle.model.layers.kind import FeedForward, Mixer
from treadle.model.parameters import NormSpec
from treadle.model.rope import rope_of_layer_type
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError

# The larger models' files state only what differs from these.
_DEFAULTS = {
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


def gemma2(config: Config) -> Spec:
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    config = with_defaults(config, vocab_size=256000, max_position_embeddings=8192, **caps)
    keys.only(config, use_bidirectional_attention=False)
    cap = config.number("attn_logit_softcapping", 0)

    def attention(name: str, index: int) -> Attention:
        scale, window = config.size("query_pre_attn_scalar") ** -0.5, _window(config, layer_type(config, index, 2))
        return llama.attention(config, name, score_scale=scale, window=window, soft_cap=cap)

    return _decoder(config, attention)


def gemma3(config: Config) -> Spec:
    config = with_defaults(config, vocab_size=262208)
    if config.switch("use_bidirectional_attention", False) or config.number("attn_logit_softcapping", 0):
        raise UserError(
            f"{config.where}: Treadle runs Gemma 3 with neither use_bidirectional_attention nor attn_logit_softcapping"
        )
    by_kind, dim = ropes_by_kind(config), llama.head_dim(config)
    local, scaled = by_kind.section(keys.SLIDING), config.section("rope_scaling").over(by_kind.section(keys.FULL))
    ropes = {
        keys.SLIDING: rope_of_layer_type(config, local, config.number("rope_local_base_freq", 1e4), dim),
        keys.FULL: rope_of_layer_type(config, scaled, config.number("rope_theta", 1e6), dim),
    }

    def attention(name: str, index: int) -> Attention:
        kind = layer_type(config, index, config.size("sliding_window_pattern", 6))
        return llama.attention(
            config,
            name,
            score_scale=config.size("query_pre_attn_scalar") ** -0.5,
            window=_window(config, kind),
            rope=ropes[kind],
            norms=llama.head_norms(config, name, offset=1),
        )

    return _decoder(config, attention)


def with_defaults(config: Config, **own: object) -> Config:
    # Some files carry a `hidden_act` too, which Gemma does not read.
    config = config.with_defaults(**_DEFAULTS | own).with_values(hidden_act=None)
    config.choice("hidden_activation", ["gelu_pytorch_tanh"])
    return config


def ropes_by_kind(config: Config) -> Config:
    by_kind = config.section("rope_parameters")
    if others := [key for key in by_kind if key not in (keys.SLIDING, keys.FULL)]:
        raise UserError(f"{by_kind.where}: {others[0]} must stand under {keys.SLIDING} or {keys.FULL}")
    return by_kind


def layer_type(config: Config, index: int, period: int) -> str:
    return keys.layer_type(
        config, index, [keys.SLIDING, keys.FULL], keys.SLIDING if (index + 1) % period else keys.FULL
    )


def layer(config: Config, name: str, mixer: Mixer, mlp: FeedForward, offset: float) -> Layer:
    def norm(part: str) -> NormSpec:
        return llama.norm(config, f"{name}.{part}_layernorm.weight", offset=offset)

    return Layer(
        mixer_norm=norm("input"),
        mixer=mixer,
        feed_forward_norm=norm("pre_feedforward"),
        feed_forward=mlp,
        output_norms=(norm("post_attention"), norm("post_feedforward")),
    )


def decoder(config: Config, make_layer: Callable[[str, int], Layer], offset: float) -> Spec:
    spec = llama.decoder(config, make_layer, offset=offset)
    return replace(spec, embedding_scale=spec.width**0.5, logit_cap=config.number("final_logit_softcapping", 0))


def _decoder(config: Config, make_attention: Callable[[str, int], Attention]) -> Spec:
    def make_layer(name: str, index: int) -> Layer:
        mlp = llama.feed_forward(config, [f"{name}.mlp"], gate="gelu")
        return layer(config, name, make_attention(f"{name}.self_attn", index), mlp, offset=1)

    return decoder(config, make_layer, offset=1)


def _window(config: Config, kind: str) -> int:
    return config.size("sliding_window") if kind == keys.SLIDING else 0
