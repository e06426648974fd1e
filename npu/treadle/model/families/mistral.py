"""Mistral, which is Llama with a sliding window in some or all layers, and Mixtral, which adds experts.

Ministral 3 lengthens its queries as the context grows.
"""

from dataclasses import replace

from treadle.config.json_file import Config
from treadle.model.families import experts, keys, llama
from treadle.model.layers.attention import Attention
from treadle.model.rope import rope_settings
from treadle.model.spec import Layer, Spec


def mistral(config: Config) -> Spec:
    config = config.with_defaults(sliding_window=4096)

    def make_layer(name: str, index: int) -> Layer:
        slides = keys.layer_type(config, index, [keys.SLIDING, keys.FULL], keys.SLIDING) == keys.SLIDING
        attention = _attention(config, name) if slides else llama.attention(config, f"{name}.self_attn")
        return llama.layer(config, name, attention, llama.feed_forward(config, [f"{name}.mlp"]))

    return llama.decoder(config, make_layer)


def ministral3(config: Config) -> Spec:
    rope = rope_settings(config)
    growth = rope.number("llama_4_scaling_beta"), rope.size("original_max_position_embeddings")
    rope = rope.with_values(llama_4_scaling_beta=None, max_position_embeddings=None)
    config = config.with_defaults(head_dim=128, rms_norm_eps=1e-5)
    config = config.with_values(rope_parameters=rope.values, rope_scaling=None)

    def make_layer(name: str, index: int) -> Layer:
        attention = replace(_attention(config, name), query_growth=growth)
        return llama.layer(config, name, attention, llama.feed_forward(config, [f"{name}.mlp"]))

    return llama.decoder(config, make_layer)


def mistral3(config: Config) -> Spec:
    """The multimodal model holds either text model."""
    kind = config.with_defaults(model_type="mistral").choice("model_type", ["mistral", "ministral3"])
    return mistral(config) if kind == "mistral" else ministral3(config)


def mixtral(config: Config) -> Spec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)

    def make_layer(name: str, index: int) -> Layer:
        block = f"{name}.block_sparse_moe"
        routed = llama.feed_forward(config, experts.names(config, block), parts=experts.MIXTRAL_PARTS)
        mixture = experts.mixture(config, f"{block}.gate", routed, normalize=True)
        return llama.layer(config, name, _attention(config, name), mixture)

    return llama.decoder(config, make_layer)


def _attention(config: Config, name: str) -> Attention:
    return llama.attention(config, f"{name}.self_attn", window=config.size("sliding_window", 0, least=0))
