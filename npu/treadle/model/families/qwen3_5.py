"""Qwen3.5: Gated DeltaNet in most layers, and in the others gated attention whose RoPE turns part of each head."""

import dataclasses

from treadle.config.json_file import Config
from treadle.model.families import llama
from treadle.model.layers.attention import Attention
from treadle.model.layers.gated_delta_net import GatedDeltaNet
from treadle.model.parameters import Linear, MatrixSpec, VectorSpec
from treadle.model.rope import read_rope
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError

_LINEAR, _FULL = "linear_attention", "full_attention"


def qwen3_5(config: Config) -> Spec:
    config = config.with_defaults(
        head_dim=256, partial_rotary_factor=0.25, max_position_embeddings=32768, num_key_value_heads=4
    )

    def make_layer(name: str, index: int) -> Layer:
        usual = _LINEAR if (index + 1) % config.size("full_attention_interval", 4) else _FULL
        is_linear = llama.layer_type(config, index, [_LINEAR, _FULL], usual) == _LINEAR
        mixer = _delta_net(config, f"{name}.linear_attn") if is_linear else _attention(config, f"{name}.self_attn")
        return llama.layer(config, name, mixer, llama.feed_forward(config, [f"{name}.mlp"]), offset=1)

    return llama.decoder(config, make_layer, offset=1)


def _attention(config: Config, name: str) -> Attention:
    rope = read_rope(config, dim := llama.head_dim(config), partial=True)
    plain = llama.attention(config, name, rope=rope, norms=llama.head_norms(config, name, offset=1))
    query, key, value = plain.qkv.stack[0]
    both = dataclasses.replace(query.linear, shape=(2 * query.shape[0], query.shape[1]))
    # Each head's query is followed by its gate.
    parts = [both.part(slice(start, start + dim)) for start in range(0, both.shape[0], dim)]
    return dataclasses.replace(plain, qkv=MatrixSpec([[*parts[::2], key, value]]), gates=MatrixSpec([parts[1::2]]))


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
        convolution=VectorSpec(f"{name}.conv1d.weight", (channels, 1, taps)),
        # They are small, and an error in a decay lasts as long as the state does.
        update_gates=MatrixSpec([[Linear(f"{name}.in_proj_{part}", (heads, hidden)) for part in "ba"]], role="exact"),
        log_decay=VectorSpec(f"{name}.A_log", (heads,)),
        decay_bias=VectorSpec(f"{name}.dt_bias", (heads,)),
        norm=llama.norm(config, f"{name}.norm.weight", value_dim),
        output_gates=MatrixSpec([[Linear(f"{name}.in_proj_z", (heads * value_dim, hidden))]]),
        output=MatrixSpec([[Linear(f"{name}.out_proj", (hidden, heads * value_dim))]]),
    )
