"""Nemotron-H and Nemotron 3: a layer is one block, of Mamba-2, attention with no RoPE, a dense network or experts."""

from dataclasses import replace

from treadle.backends.operands import Activation
from treadle.config.json_file import Config
from treadle.model.families import experts, keys, llama, mamba
from treadle.model.layers.dense import Dense
from treadle.model.layers.mixture import Mixture
from treadle.model.rope import no_rope
from treadle.model.spec import Layer, Spec

_BLOCKS = {"M": keys.LINEAR, "*": keys.FULL, "-": "mlp", "E": "moe"}
_SPELLINGS = {
    "rms_norm_eps": "layer_norm_epsilon",
    "head_dim": "attention_head_dim",
    "mamba_n_heads": "mamba_num_heads",
    "mamba_d_head": "mamba_head_dim",
    "mamba_d_state": "ssm_state_size",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_proj_bias": "use_bias",
    "time_step_limit": "mamba_dt_limit",
}


def nemotron_h(config: Config) -> Spec:
    config = keys.respelt(config, **_SPELLINGS).with_defaults(head_dim=128, rms_norm_eps=1e-5, mamba_n_groups=8)
    keys.only(config, mlp_hidden_act="relu2", mamba_hidden_act="silu", attention_bias=False, sliding_window=None)
    kinds = keys.layer_types(config, "layers_block_type") or keys.layer_types(config)
    kinds = kinds or [_BLOCKS.get(letter, letter) for letter in config.text("hybrid_override_pattern")]
    config = config.with_values(layer_types=None, layers_block_type=kinds, num_hidden_layers=len(kinds))

    def make_layer(_: str, index: int) -> Layer:
        name, norm = f"backbone.layers.{index}.mixer", llama.norm(config, f"backbone.layers.{index}.norm.weight")
        match keys.layer_type(config, index, list(_BLOCKS.values()), "", "layers_block_type"):
            case keys.LINEAR:
                return Layer(mixer_norm=norm, mixer=mamba.mixer(config, name))
            case keys.FULL:
                return Layer(mixer_norm=norm, mixer=llama.attention(config, name, rope=no_rope()))
            case "mlp":
                return Layer(feed_forward_norm=norm, feed_forward=_dense(config, [name], "intermediate_size"))
        return Layer(feed_forward_norm=norm, feed_forward=_mixture(config, name))

    spec = llama.decoder(config, make_layer, table="backbone.embeddings")
    return replace(spec, final_norm=llama.norm(config, "backbone.norm_f.weight"))


def _dense(config: Config, names: list[str], size: str) -> Dense:
    bias, parts = config.switch("mlp_bias", False), ("up_proj", "down_proj")
    return llama.feed_forward(config, names, inner=config.size(size), parts=parts, gate=Activation("relu2"), bias=bias)


def _mixture(config: Config, name: str) -> Mixture:
    keys.only(config, mlp_bias=False, n_shared_experts=1)
    hidden, narrow = config.size("hidden_size"), keys.respelt(config, hidden_size="moe_latent_size")
    routed = _dense(narrow, experts.names(config, name), "moe_intermediate_size")
    shared = _dense(config, [f"{name}.shared_experts"], "moe_shared_expert_intermediate_size")
    mixture, latent = experts.sigmoid_mixture(config, f"{name}.gate", routed, shared), routed.up.inputs
    if "moe_latent_size" not in config:
        return mixture
    into, out = f"{name}.fc1_latent_proj", f"{name}.fc2_latent_proj"
    return replace(mixture, latent=(llama.matrix(into, latent, hidden), llama.matrix(out, hidden, latent)))
