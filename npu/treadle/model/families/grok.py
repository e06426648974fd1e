"""Grok-1, in the layout of hpcai-tech/grok-1, with xAI's own arithmetic where the ports differ from it.

That means GELU's tanh form, router scores that are not renormalised, and attn_output_multiplier as the scale of the
scores, applied once.
"""

import dataclasses

from treadle.config.json_file import Config
from treadle.model.families import experts, llama
from treadle.model.parameters import NormSpec
from treadle.model.spec import Layer, Spec


def grok_1(config: Config) -> Spec:
    config = config.with_defaults(rms_norm_eps=1e-5, tie_word_embeddings=True, max_position_embeddings=8192)
    scale, cap = config.number("attn_output_multiplier"), config.number("max_attn_value", 30)

    def make_layer(name: str, index: int) -> Layer:
        def norm(part: str) -> NormSpec:
            return llama.norm(config, f"{name}.{part}_norm.scale")

        names = experts.names(config, f"{name}.moe_block")
        routed = llama.feed_forward(config, names, parts=("linear", "linear_v", "linear_1"), gate="gelu")
        return Layer(
            mixer_norm=norm("pre_attn"),
            mixer=llama.attention(config, f"{name}.attn", score_scale=scale, soft_cap=cap),
            feed_forward_norm=norm("pre_moe"),
            feed_forward=experts.mixture(config, f"{name}.moe_block.gate", routed, normalize=False),
            output_norms=(norm("post_attn"), norm("post_moe")),
        )

    return dataclasses.replace(
        llama.decoder(config, make_layer, logit_scale=config.number("output_multiplier_scale")),
        embedding_scale=config.number("embedding_multiplier_scale"),
        final_norm=llama.norm(config, "model.norm.scale"),
    )
