"""Mistral, which is Llama with a sliding window in some or all layers, and Mixtral, which adds experts."""

from treadle.config.json_file import Config
from treadle.model.families import llama
from treadle.model.layers.attention import Attention
from treadle.model.spec import Layer, Spec


def mistral(config: Config) -> Spec:
    config = config.with_defaults(sliding_window=4096)

    def make_layer(name: str, index: int) -> Layer:
        slides = llama.layer_type(config, index, [llama.SLIDING, llama.FULL], llama.SLIDING) == llama.SLIDING
        attention = _attention(config, name) if slides else llama.attention(config, f"{name}.self_attn")
        return llama.layer(config, name, attention, llama.feed_forward(config, [f"{name}.mlp"]))

    return llama.decoder(config, make_layer)


def mixtral(config: Config) -> Spec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)

    def make_layer(name: str, index: int) -> Layer:
        block = f"{name}.block_sparse_moe"
        experts = llama.feed_forward(config, llama.expert_names(config, block), parts=("w1", "w3", "w2"))
        mixture = llama.mixture(config, f"{block}.gate", experts, normalize=True)
        return llama.layer(config, name, _attention(config, name), mixture)

    return llama.decoder(config, make_layer)


def _attention(config: Config, name: str) -> Attention:
    return llama.attention(config, f"{name}.self_attn", window=config.size("sliding_window", 0, least=0))
