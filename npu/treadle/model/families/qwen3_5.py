"""Qwen3.5: Gated DeltaNet in most layers, and in the others gated attention whose RoPE turns part of each head.

Its larger models and Qwen3-Next have experts, and a shared one behind a gate.
"""

from collections.abc import Callable
from dataclasses import replace

from treadle.config.json_file import Config
from treadle.model.families import keys, llama, qwen
from treadle.model.layers.attention import Attention
from treadle.model.layers.convolution import Convolution
from treadle.model.layers.gated_delta_net import GatedDeltaNet
from treadle.model.layers.kind import FeedForward
from treadle.model.layers.mixture import Mixture
from treadle.model.parameters import Linear, MatrixSpec, Part, VectorSpec
from treadle.model.rope import read_rope
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError


def qwen3_5(config: Config) -> Spec:
    config = config.with_defaults(num_key_value_heads=4)
    return _decoder(config, _delta_net, lambda config, block, index: llama.feed_forward(config, [block]))


def qwen3_5_moe(config: Config) -> Spec:
    keys.only(config, norm_topk_prob=True)
    return _decoder(config, _delta_net, _mixture)


def qwen3_next(config: Config) -> Spec:
    return _decoder(config, _fused_delta_net, _mixture)


def _decoder(
    config: Config, delta_net: Callable[[Config, str], GatedDeltaNet], mlp: Callable[[Config, str, int], FeedForward]
) -> Spec:
    config = config.with_defaults(
        head_dim=256, partial_rotary_factor=0.25, max_position_embeddings=32768, num_key_value_heads=2
    )

    def make_layer(name: str, index: int) -> Layer:
        usual = keys.LINEAR if (index + 1) % config.size("full_attention_interval", 4) else keys.FULL
        is_linear = keys.layer_type(config, index, [keys.LINEAR, keys.FULL], usual) == keys.LINEAR
        mixer = delta_net(config, f"{name}.linear_attn") if is_linear else _attention(config, f"{name}.self_attn")
        return llama.layer(config, name, mixer, mlp(config, f"{name}.mlp", index), offset=1)

    return llama.decoder(config, make_layer, offset=1)


def _mixture(config: Config, block: str, index: int) -> FeedForward:
    mlp = qwen.dense_or_mixture(config.with_defaults(norm_topk_prob=True), block, index)
    if not isinstance(mlp, Mixture):
        return mlp
    shared = llama.feed_forward(
        config, [f"{block}.shared_expert"], inner=config.size("shared_expert_intermediate_size")
    )
    gate = llama.matrix(f"{block}.shared_expert_gate", 1, shared.up.inputs, exact=True)
    return replace(mlp, shared=replace(shared, gate=gate))


def _attention(config: Config, name: str) -> Attention:
    rope = read_rope(config, dim := llama.head_dim(config), partial=True)
    plain = llama.attention(config, name, rope=rope, norms=llama.head_norms(config, name, offset=1))
    query, key, value = plain.qkv.stack[0]
    both = replace(query.linear, shape=(2 * query.shape[0], query.shape[1]))
    # Each head's query is followed by its gate.
    parts = [both.part(slice(start, start + dim)) for start in range(0, both.shape[0], dim)]
    return replace(plain, qkv=MatrixSpec([[*parts[::2], key, value]]), gates=MatrixSpec([parts[1::2]]))


def _delta_net(config: Config, name: str) -> GatedDeltaNet:
    hidden, taps = config.size("hidden_size"), config.size("linear_conv_kernel_dim", 4, least=2, most=16)
    key_heads, key_dim = config.size("linear_num_key_heads", 16), config.size("linear_key_head_dim", 128)
    heads, value_dim = config.size("linear_num_value_heads", 32), config.size("linear_value_head_dim", 128)
    if heads % key_heads:
        raise UserError(f"{config.where}: {heads} linear value heads cannot share {key_heads} key heads evenly")
    channels = 2 * key_heads * key_dim + heads * value_dim
    return GatedDeltaNet(
        key_heads=key_heads,
        key_dim=key_dim,
        value_heads=heads,
        value_dim=value_dim,
        qkv=MatrixSpec([[Linear(f"{name}.in_proj_qkv", (channels, hidden))]]),
        convolution=Convolution.named([f"{name}.conv1d"], channels, taps),
        # They are small, and an error in a decay lasts as long as the state does.
        update_gates=MatrixSpec([[Linear(f"{name}.in_proj_{part}", (heads, hidden)) for part in "ba"]], role="exact"),
        log_decay=VectorSpec(f"{name}.A_log", (heads,)),
        decay_bias=VectorSpec(f"{name}.dt_bias", (heads,)),
        norm=llama.norm(config, f"{name}.norm.weight", value_dim),
        output_gates=MatrixSpec([[Linear(f"{name}.in_proj_z", (heads * value_dim, hidden))]]),
        output=MatrixSpec([[Linear(f"{name}.out_proj", (hidden, heads * value_dim))]]),
    )


def _fused_delta_net(config: Config, name: str) -> GatedDeltaNet:
    """Qwen3-Next has two tensors, in each of which one key head's projections follow another's."""
    net = _delta_net(config, name)
    sharers = net.value_heads // net.key_heads

    def by_kind(part: str, *sizes: int) -> list[list[Part]]:
        whole = Linear(f"{name}.in_proj_{part}", (net.key_heads * sum(sizes), net.qkv.inputs))
        parts = whole.split(*sizes * net.key_heads)
        return [parts[kind :: len(sizes)] for kind in range(len(sizes))]

    queries, own_keys, values, gates = by_kind("qkvz", *[net.key_dim] * 2, *[sharers * net.value_dim] * 2)
    strengths, decays = by_kind("ba", sharers, sharers)
    return replace(
        net,
        qkv=MatrixSpec([queries + own_keys + values]),
        update_gates=replace(net.update_gates, stack=[strengths + decays]),
        output_gates=MatrixSpec([gates]),
    )
