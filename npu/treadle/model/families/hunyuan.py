"""Hunyuan 3: Qwen3's attention, and DeepSeek-V3's experts under other names."""

from treadle.config.json_file import Config
from treadle.model.families import experts, keys, llama
from treadle.model.spec import Layer, Spec


def hy_v3(config: Config) -> Spec:
    config = config.with_defaults(head_dim=128, rms_norm_eps=1e-5, rope_theta=11158840, router_scaling_factor=2.826)
    config = keys.respelt(config, routed_scaling_factor="router_scaling_factor", n_shared_experts="num_shared_experts")
    keys.only(config, qk_norm=True, route_norm=True, moe_router_use_sigmoid=True, moe_router_enable_expert_bias=True)
    bias = config.switch("mlp_bias", False)

    def make_layer(name: str, index: int) -> Layer:
        attention = llama.attention(config, f"{name}.self_attn", norms=llama.head_norms(config, f"{name}.self_attn"))
        block = f"{name}.mlp"
        if not experts.is_sparse(config, index):
            return llama.layer(config, name, attention, llama.feed_forward(config, [block], bias=bias))
        routed = llama.feed_forward(config, experts.names(config, block), inner=config.size("moe_intermediate_size"))
        shared = experts.shared_experts(config, f"{block}.shared_mlp", bias)
        mixture = experts.sigmoid_mixture(config, f"{block}.router.gate", routed, shared, f"{block}.expert_bias")
        return llama.layer(config, name, attention, mixture)

    return llama.decoder(config, make_layer)
