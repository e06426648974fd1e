"""LFM2: gated short convolutions in most layers, and attention with normed heads in the others."""

from dataclasses import replace

from treadle.config.json_file import Config
from treadle.model.families import experts, keys, llama
from treadle.model.layers.attention import Attention
from treadle.model.layers.convolution import Convolution, GatedConvolution
from treadle.model.parameters import Linear, MatrixSpec
from treadle.model.spec import Layer, Spec


def lfm2(config: Config) -> Spec:
    config = config.with_defaults(norm_eps=1e-5, tie_word_embeddings=True, rope_theta=1e6, block_ffn_dim_multiplier=1)
    config = keys.respelt(
        config, rms_norm_eps="norm_eps", tie_word_embeddings="tie_embedding", intermediate_size="block_ff_dim"
    )
    keys.only(config, block_use_swiglu=True, use_pos_enc=True)
    inner = config.size("intermediate_size")
    if config.switch("block_auto_adjust_ff_dim", True):
        inner = 2 * inner // 3
        if "block_ffn_dim_multiplier" in config:
            inner = int(inner * config.number("block_ffn_dim_multiplier"))
            inner += -inner % config.size("block_multiple_of", 256)

    def make_layer(name: str, index: int) -> Layer:
        attends = "full_attn_idxs" not in config or index in config.items("full_attn_idxs", int)
        attends = keys.layer_type(config, index, ["conv", keys.FULL], keys.FULL if attends else "conv") == keys.FULL
        return Layer(
            mixer_norm=llama.norm(config, f"{name}.operator_norm.weight"),
            mixer=_attention(config, f"{name}.self_attn") if attends else _convolution(config, f"{name}.conv"),
            feed_forward_norm=llama.norm(config, f"{name}.ffn_norm.weight"),
            feed_forward=llama.feed_forward(config, [f"{name}.feed_forward"], inner=inner, parts=experts.MIXTRAL_PARTS),
        )

    return replace(llama.decoder(config, make_layer), final_norm=llama.norm(config, "model.embedding_norm.weight"))


def _attention(config: Config, name: str) -> Attention:
    query, key = (llama.norm(config, f"{name}.{part}_layernorm.weight", llama.head_dim(config)) for part in "qk")
    return llama.attention(config, name, output="out_proj", norms=(query, key))


def _convolution(config: Config, name: str) -> GatedConvolution:
    width, bias = config.size("hidden_size"), config.switch("conv_bias", False)
    taps = config.size("conv_L_cache", 3, least=2, most=16)
    return GatedConvolution(
        projections=MatrixSpec([Linear(f"{name}.in_proj", (3 * width, width), bias).split(width, width, width)]),
        convolution=Convolution.named([f"{name}.conv"], width, taps, bias, silu=False),
        output=llama.matrix(f"{name}.out_proj", width, width, bias),
    )
