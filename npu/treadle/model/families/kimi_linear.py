"""Kimi Linear: delta attention in most layers, latent attention with no RoPE in the others, and DeepSeek's experts."""

from dataclasses import replace

from treadle.config.json_file import Config
from treadle.model.families import deepseek, experts, keys, llama
from treadle.model.layers.convolution import Convolution
from treadle.model.layers.kimi_delta import KimiDelta
from treadle.model.layers.kind import Mixer
from treadle.model.parameters import Linear, MatrixSpec, VectorSpec
from treadle.model.rope import no_rope
from treadle.model.spec import Layer, Spec

_SPELLINGS = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}


def kimi_linear(config: Config) -> Spec:
    config = keys.respelt(config, **_SPELLINGS).with_defaults(rms_norm_eps=1e-5, routed_scaling_factor=2.446)
    keys.only(config, mla_use_nope=True, rope_scaling=None, moe_router_activation_func="sigmoid", moe_layer_freq=1)
    listed = config.section("linear_attn_config").items("full_attn_layers", int)  # It counts from 1.

    def make_layer(name: str, index: int) -> Layer:
        usual = keys.FULL if (index + 1 in listed if listed else index and not index % 4) else keys.LINEAR
        attends = keys.layer_type(config, index, [keys.LINEAR, keys.FULL], usual) == keys.FULL
        mixer, block = (_attention if attends else _delta)(config, f"{name}.self_attn"), f"{name}.block_sparse_moe"
        if not experts.is_sparse(config, index):
            return llama.layer(config, name, mixer, llama.feed_forward(config, [f"{name}.mlp"]))
        names, inner = experts.names(config, block), config.size("moe_intermediate_size")
        routed = llama.feed_forward(config, names, inner=inner, parts=experts.MIXTRAL_PARTS)
        shared = experts.shared_experts(config, f"{block}.shared_experts")
        return llama.layer(config, name, mixer, experts.sigmoid_mixture(config, f"{block}.gate", routed, shared))

    return llama.decoder(config, make_layer)


def _attention(config: Config, name: str) -> Mixer:
    latent = deepseek.attention(config, name)
    return replace(latent, rope=no_rope(latent.heads.rotary_dim))


def _delta(config: Config, name: str) -> Mixer:
    own, hidden = config.section("linear_attn_config"), config.size("hidden_size")
    heads = own.size("num_heads", config.size("linear_num_heads", 32))
    dim = own.size("head_dim", config.size("linear_head_dim", 128))
    taps = own.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim", 4), least=2, most=16)
    width = heads * dim

    def low_rank(part: str, exact: bool) -> tuple[MatrixSpec, MatrixSpec]:
        first = llama.matrix(f"{name}.{part}_a_proj", dim, hidden, exact=exact)
        return first, llama.matrix(f"{name}.{part}_b_proj", width, dim, exact=exact)

    return KimiDelta(
        heads=range(heads),
        dim=dim,
        qkv=MatrixSpec([[Linear(f"{name}.{part}_proj", (width, hidden)) for part in "qkv"]]),
        convolution=Convolution.named([f"{name}.{part}_conv1d" for part in "qkv"], width, taps),
        # They are small, and an error in a decay lasts as long as the state does.
        strengths=llama.matrix(f"{name}.b_proj", heads, hidden, exact=True),
        decays=low_rank("f", exact=True),
        log_decay=VectorSpec(f"{name}.A_log", (1, 1, heads, 1)),
        decay_bias=VectorSpec(f"{name}.dt_bias", (width,)),
        norm=llama.norm(config, f"{name}.o_norm.weight", dim),
        output_gates=low_rank("g", exact=False),
        output=llama.matrix(f"{name}.o_proj", hidden, width),
    )
