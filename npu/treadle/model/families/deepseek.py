"""DeepSeek-V3, R1 and Kimi K2: latent attention, grouped sigmoid routing, shared experts and an MTP layer."""

from collections.abc import Callable
from dataclasses import replace

from treadle.backends.operands import LatentHeads
from treadle.config.json_file import Config
from treadle.model.families import experts, llama
from treadle.model.layers.kind import Mixer
from treadle.model.layers.latent_attention import LatentAttention
from treadle.model.parameters import Linear, MatrixSpec, NormSpec, Part
from treadle.model.rope import read_rope, rope_settings, yarn_gain
from treadle.model.spec import Layer, Predictor, Spec

DEFAULTS = {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}
_INNER_EPS = 1e-6  # The two norms inside attention do not take the config's.


def deepseek_v3(config: Config) -> Spec:
    config = config.over(Config(DEFAULTS, config.where))
    return decoder(config, lambda name, index: attention(config, name))


def decoder(config: Config, make_attention: Callable[[str, int], Mixer]) -> Spec:
    """Everything but attention, for the families that took it over."""
    for key, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
        if (stated := config.text(key, only)) != only:
            config.object_to(f"{key} must be {only}, not {stated!r}")

    def make_layer(name: str, index: int) -> Layer:
        mixer, block = make_attention(f"{name}.self_attn", index), f"{name}.mlp"
        if not experts.is_sparse(config, index):
            return llama.layer(config, name, mixer, llama.feed_forward(config, [block]))
        routed = llama.feed_forward(config, experts.names(config, block), inner=config.size("moe_intermediate_size"))
        shared = experts.shared_experts(config, f"{block}.shared_experts")
        return llama.layer(config, name, mixer, experts.sigmoid_mixture(config, f"{block}.gate", routed, shared))

    spec = llama.decoder(config, make_layer)
    if not config.size("num_nextn_predict_layers", 0, least=0):
        return spec
    name = f"model.layers.{len(spec.layers)}"
    predictor = Predictor(
        embedding_norm=llama.norm(config, f"{name}.enorm.weight"),
        hidden_norm=llama.norm(config, f"{name}.hnorm.weight"),
        projection=llama.matrix(f"{name}.eh_proj", spec.width, 2 * spec.width),
        layer=make_layer(name, len(spec.layers)),
        final_norm=llama.norm(config, f"{name}.shared_head.norm.weight"),
    )
    return replace(spec, predictor=predictor)


def attention(config: Config, name: str) -> LatentAttention:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads", most=1 << 12)
    rank, rotary, bias = (
        config.size("kv_lora_rank"),
        config.size("qk_rope_head_dim", most=1 << 16),
        config.switch("attention_bias", False),
    )
    plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    rope = rope_settings(config)
    scale = (plain + rotary) ** -0.5 * yarn_gain(rope.number("factor", 1), rope.number("mscale_all_dim", 0)) ** 2

    def matrix(part: str, outputs: int, inputs: int, bias: bool = False) -> MatrixSpec:
        return llama.matrix(f"{name}.{part}", outputs, inputs, bias)

    compression, query = None, matrix("q_proj", heads * (plain + rotary), hidden)
    if query_rank := config.size("q_lora_rank", 0, least=0):
        norm = NormSpec(f"{name}.q_a_layernorm.weight", (query_rank,), eps=_INNER_EPS)
        compression = matrix("q_a_proj", query_rank, hidden, bias), norm
        query = matrix("q_b_proj", heads * (plain + rotary), query_rank)
    expansion = Linear(f"{name}.kv_b_proj", (heads * (plain + value), rank))
    starts = range(0, expansion.shape[0], plain + value)
    return LatentAttention(
        heads=LatentHeads(heads, rank, rotary, scale, interleaved=config.switch("rope_interleave", True)),
        rope=read_rope(config, rotary),
        query_compression=compression,
        query=query,
        latent=matrix("kv_a_proj_with_mqa", rank + rotary, hidden, bias),
        latent_norm=NormSpec(f"{name}.kv_a_layernorm.weight", (rank,), eps=_INNER_EPS),
        query_to_latent=MatrixSpec(
            [[Part(expansion, slice(s, s + plain), transposed=True)] for s in starts], role="exact"
        ),
        latent_to_value=MatrixSpec(
            [[Part(expansion, slice(s + plain, s + plain + value))] for s in starts], role="exact"
        ),
        output=matrix("o_proj", hidden, heads * value, bias),
    )
