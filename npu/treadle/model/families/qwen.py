"""Qwen2, which has biases on queries, keys and values; Qwen3, which norms each head instead; and Qwen3 with experts."""

from treadle.config.json_file import Config
from treadle.model.families import experts, keys, llama
from treadle.model.layers.attention import Attention
from treadle.model.layers.dense import Dense
from treadle.model.layers.mixture import Mixture
from treadle.model.spec import Layer, Spec


def qwen2(config: Config) -> Spec:
    def make_layer(name: str, index: int) -> Layer:
        attention = llama.attention(config, f"{name}.self_attn", qkv_bias=True, window=_window(config, index))
        return llama.layer(config, name, attention, llama.feed_forward(config, [f"{name}.mlp"]))

    return llama.decoder(config, make_layer)


def qwen3(config: Config) -> Spec:
    config = config.with_defaults(head_dim=128)

    def make_layer(name: str, index: int) -> Layer:
        attention = _normed_attention(config, name, _window(config, index))
        return llama.layer(config, name, attention, llama.feed_forward(config, [f"{name}.mlp"]))

    return llama.decoder(config, make_layer)


def qwen3_moe(config: Config) -> Spec:
    def make_layer(name: str, index: int) -> Layer:
        attention = _normed_attention(config, name, _window(config, index=None))
        return llama.layer(config, name, attention, dense_or_mixture(config, f"{name}.mlp", index))

    return llama.decoder(config, make_layer)


def dense_or_mixture(config: Config, block: str, index: int) -> Dense | Mixture:
    if index in config.items("mlp_only_layers", int) or (index + 1) % config.size("decoder_sparse_step", 1):
        return llama.feed_forward(config, [block])
    routed = llama.feed_forward(config, experts.names(config, block), inner=config.size("moe_intermediate_size"))
    return experts.mixture(config, f"{block}.gate", routed, normalize=config.switch("norm_topk_prob", False))


def _normed_attention(config: Config, name: str, window: int) -> Attention:
    return llama.attention(
        config, f"{name}.self_attn", window=window, norms=llama.head_norms(config, f"{name}.self_attn")
    )


def _window(config: Config, index: int | None) -> int:
    """The dense models choose layer by layer; the one with experts, which passes no index, does not."""
    slides = config.switch("use_sliding_window", False)
    if slides and index is not None:
        usual = keys.SLIDING if index >= config.size("max_window_layers", 28, least=0) else keys.FULL
        slides = keys.layer_type(config, index, [keys.SLIDING, keys.FULL], usual) == keys.SLIDING
    return config.with_defaults(sliding_window=4096).size("sliding_window", 0, least=0) if slides else 0
