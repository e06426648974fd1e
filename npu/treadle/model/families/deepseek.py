"""DeepSeek-V3 and R1: latent attention, grouped sigmoid routing, shared experts and an MTP layer."""

import dataclasses

from treadle.backends.operands import LatentHeads
from treadle.config.json_file import Config
from treadle.model.families import llama
from treadle.model.layers.latent_attention import LatentAttention
from treadle.model.layers.mixture import Mixture
from treadle.model.parameters import Linear, MatrixSpec, NormSpec, Part, VectorSpec
from treadle.model.rope import read_rope, rope_settings, yarn_gain
from treadle.model.spec import Layer, Predictor, Spec
from treadle_common.errors import UserError

_INNER_EPS = 1e-6  # The two norms inside attention do not take the config's.


def deepseek_v3(config: Config) -> Spec:
    for key, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
        if (stated := config.text(key, only)) != only:
            config.object_to(f"{key} must be {only}, not {stated!r}")

    def make_layer(name: str, index: int) -> Layer:
        is_dense = index < config.size("first_k_dense_replace", 3, least=0)
        mlp = llama.feed_forward(config, [f"{name}.mlp"]) if is_dense else _mixture(config, f"{name}.mlp")
        return llama.layer(config, name, _attention(config, f"{name}.self_attn"), mlp)

    spec = llama.decoder(config, make_layer)
    if not config.size("num_nextn_predict_layers", 0, least=0):
        return spec
    name = f"model.layers.{len(spec.layers)}"
    predictor = Predictor(
        embedding_norm=llama.norm(config, f"{name}.enorm.weight"),
        hidden_norm=llama.norm(config, f"{name}.hnorm.weight"),
        projection=MatrixSpec([[Linear(f"{name}.eh_proj", (spec.width, 2 * spec.width))]]),
        layer=make_layer(name, len(spec.layers)),
        final_norm=llama.norm(config, f"{name}.shared_head.norm.weight"),
    )
    return dataclasses.replace(spec, predictor=predictor)


def _attention(config: Config, name: str) -> LatentAttention:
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
        return MatrixSpec([[Linear(f"{name}.{part}", (outputs, inputs), bias)]])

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


def _mixture(config: Config, name: str) -> Mixture:
    names, inner = llama.expert_names(config, name), config.size("moe_intermediate_size")
    mixture = llama.mixture(
        config,
        f"{name}.gate",
        llama.feed_forward(config, names, inner=inner),
        normalize=config.switch("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 2.5),
    )
    groups = config.size("n_group", 8)
    kept, shared = config.size("topk_group", 4, most=groups), config.size("n_shared_experts", 1, least=0)
    if len(names) % groups or kept * len(names) // groups < mixture.routing.chosen:
        raise UserError(
            f"{config.where}: {len(names)} experts must make n_group ({groups}) equal groups, "
            f"of which topk_group ({kept}) hold num_experts_per_tok ({mixture.routing.chosen}) or more"
        )
    return dataclasses.replace(
        mixture,
        routing=dataclasses.replace(mixture.routing, sigmoid=True, groups=groups, kept_groups=kept),
        choice_bias=VectorSpec(f"{name}.gate.e_score_correction_bias", (len(names),)),
        shared=llama.feed_forward(config, [f"{name}.shared_experts"], inner=inner * shared) if shared else None,
    )
