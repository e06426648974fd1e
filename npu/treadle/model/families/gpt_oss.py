"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and clamped gates."""

from dataclasses import replace

from treadle.backends.operands import Activation
from treadle.config.json_file import Config
from treadle.model.families import experts, keys, llama
from treadle.model.parameters import VectorSpec
from treadle.model.spec import Layer, Spec

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Config) -> Spec:
    config = config.with_defaults(head_dim=64, attention_bias=True, rms_norm_eps=1e-5, rope_theta=150000)
    if "rope_scaling" not in config and "rope_parameters" not in config:
        config = config.with_values(rope_scaling=_YARN)
    swiglu = Activation("swiglu_oai", config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702))

    def make_layer(name: str, index: int) -> Layer:
        kind = keys.layer_type(config, index, [keys.SLIDING, keys.FULL], keys.FULL if index % 2 else keys.SLIDING)
        window = config.size("sliding_window", 128) if kind == keys.SLIDING else 0
        plain = llama.attention(config, f"{name}.self_attn", window=window)
        sinks = VectorSpec(f"{name}.self_attn.sinks", (plain.heads.queries,))
        attention = replace(plain, heads=replace(plain.heads, needs_lse=True), sinks=sinks)
        routed = llama.feed_forward(config, experts.names(config, f"{name}.mlp"), gate=swiglu, bias=True)
        mixture = experts.mixture(config, f"{name}.mlp.router", routed, normalize=True, router_bias=True)
        return llama.layer(config, name, attention, mixture)

    return llama.decoder(config, make_layer)
