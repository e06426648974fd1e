"""LongCat-Flash: pairs of dense layers with latent attention. Experts, of which some are idle, bridge each pair."""

from dataclasses import replace

from treadle.config.json_file import Config
from treadle.model.families import deepseek, experts, keys, llama
from treadle.model.layers.latent_attention import LatentAttention
from treadle.model.layers.mixture import Mixture
from treadle.model.layers.side_mixture import ShortcutEnd, ShortcutStart
from treadle.model.parameters import VectorSpec
from treadle.model.spec import Layer, Spec


def longcat_flash(config: Config) -> Spec:
    config = config.with_defaults(rms_norm_eps=1e-5, rope_theta=1e7, routed_scaling_factor=6, zero_expert_num=256)
    config = keys.respelt(config, intermediate_size="ffn_hidden_size", num_experts_per_tok="moe_topk")
    config = config.with_values(num_hidden_layers=2 * config.size("num_layers"))
    keys.only(config, mla_scale_q_lora=True, mla_scale_kv_lora=True, attention_method="MLA")
    keys.only(config, zero_expert_type="identity", router_bias=False, norm_topk_prob=False)

    def make_layer(_: str, index: int) -> Layer:
        name, half = f"model.layers.{index // 2}", index % 2
        dense = llama.feed_forward(config, [f"{name}.mlps.{half}"])
        return Layer(
            mixer_norm=llama.norm(config, f"{name}.input_layernorm.{half}.weight"),
            mixer=_attention(config, f"{name}.self_attn.{half}"),
            feed_forward_norm=llama.norm(config, f"{name}.post_attention_layernorm.{half}.weight"),
            feed_forward=ShortcutEnd(dense=dense)
            if half
            else ShortcutStart(dense=dense, mixture=_mixture(config, name)),
        )

    return llama.decoder(config, make_layer)


def _attention(config: Config, name: str) -> LatentAttention:
    """Both compressed vectors are scaled up to the size of the hidden state."""
    plain, hidden = deepseek.attention(config, name), config.size("hidden_size")
    return replace(
        plain,
        query=replace(plain.query, scale=(hidden / config.size("q_lora_rank")) ** 0.5),
        latent_norm=replace(plain.latent_norm, scale=(hidden / plain.heads.rank) ** 0.5),
    )


def _mixture(config: Config, layer: str) -> Mixture:
    names, router = experts.names(config, f"{layer}.mlp"), f"{layer}.mlp.router"
    zeros = config.size("zero_expert_num", 0, least=0, most=experts.MOST - len(names))
    routed = llama.feed_forward(config, names, inner=config.size("expert_ffn_hidden_size"))
    return replace(
        experts.mixture(config, router, routed, normalize=False, scale=config.number("routed_scaling_factor")),
        router=llama.matrix(f"{router}.classifier", len(names) + zeros, config.size("hidden_size"), exact=True),
        choice_bias=VectorSpec(f"{router}.e_score_correction_bias", (len(names) + zeros,)),
        zero_experts=zeros,
    )
