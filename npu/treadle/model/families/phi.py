"""Phi-3 and Phi-4: Llama with fused projections, and LongRoPE on all or part of each head."""

from dataclasses import replace

from treadle.config.json_file import Config
from treadle.model.families import llama
from treadle.model.rope import read_rope
from treadle.model.spec import Layer, Spec


def phi3(config: Config) -> Spec:
    config = config.with_defaults(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    rope, window = read_rope(config, llama.head_dim(config), partial=True), config.size("sliding_window", 0, least=0)
    if window >= config.size("max_position_embeddings"):
        window = 0  # It hides nothing, and the cache would keep less of a prefix.

    def make_layer(name: str, index: int) -> Layer:
        plain = llama.attention(config.with_values(attention_bias=False), f"{name}.self_attn", window=window, rope=rope)
        qkv = llama.matrix(f"{name}.self_attn.qkv_proj", plain.qkv.outputs, plain.qkv.inputs)
        inner = config.size("intermediate_size")
        mlp = llama.fused_feed_forward(config, f"{name}.mlp.gate_up_proj", f"{name}.mlp.down_proj", inner)
        return llama.layer(config, name, replace(plain, qkv=qkv), mlp)

    return llama.decoder(config, make_layer)
