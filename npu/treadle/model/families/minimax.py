"""MiniMax-M2: experts in every layer, and one norm over all the queries and one over all the keys."""

from dataclasses import replace

from treadle.config.json_file import Config
from treadle.model.families import experts, keys, llama
from treadle.model.rope import read_rope
from treadle.model.spec import Layer, Spec


def minimax_m2(config: Config) -> Spec:
    config = config.with_defaults(head_dim=128, num_key_value_heads=8, rope_theta=5e6)
    keys.only(config, use_qk_norm=True, qk_norm_type="per_layer", scoring_func="sigmoid", use_routing_bias=True)
    keys.only(config, shared_intermediate_size=0, attn_type_list=[1] * config.size("num_hidden_layers", most=1024))
    dim = llama.head_dim(config)
    rope = read_rope(
        config.with_defaults(partial_rotary_factor=config.size("rotary_dim", dim) / dim), dim, partial=True
    )

    def make_layer(name: str, index: int) -> Layer:
        plain, block = llama.attention(config, f"{name}.self_attn", rope=rope), f"{name}.block_sparse_moe"
        queries = llama.norm(config, f"{name}.self_attn.q_norm.weight", plain.heads.queries * dim)
        norms = queries, llama.norm(config, f"{name}.self_attn.k_norm.weight", plain.heads.kv * dim)
        routed = llama.feed_forward(config, experts.names(config, block), parts=experts.MIXTRAL_PARTS)
        mixture = experts.sigmoid_mixture(config, f"{block}.gate", routed, None, f"{block}.e_score_correction_bias")
        return llama.layer(config, name, replace(plain, joint_norms=norms), mixture)

    return llama.decoder(config, make_layer)
