"""Granite: four multipliers. Its experts lie in two tensors a layer, and its hybrids have Mamba-2 in most layers."""

from collections.abc import Callable
from dataclasses import replace

from treadle.config.json_file import Config
from treadle.model.families import experts, keys, llama, mamba
from treadle.model.layers.dense import Dense
from treadle.model.layers.kind import FeedForward, Mixer
from treadle.model.layers.mixture import Mixture
from treadle.model.parameters import Linear, MatrixSpec, Part
from treadle.model.rope import Rope, no_rope
from treadle.model.spec import Spec
from treadle_common.errors import UserError


def granite(config: Config) -> Spec:
    def blocks(name: str, index: int) -> tuple[Mixer, FeedForward]:
        mlp = llama.feed_forward(config, [f"{name}.mlp"], bias=config.switch("mlp_bias", False), scale=_scale(config))
        return _attention(config, name), mlp

    return _decoder(config, blocks)


def granite_moe(config: Config) -> Spec:
    return _decoder(config, lambda name, index: (_attention(config, name), _mixture(config, name)))


def granite_hybrid(config: Config) -> Spec:
    config = keys.respelt(config, layer_types="layers_block_type").with_defaults(mamba_n_groups=1, mamba_d_state=256)
    keys.only(config, normalization_function="rmsnorm")
    rope = None if config.text("position_embedding_type", "nope") == "rope" else no_rope()
    if config.values.get("mamba_d_head", "auto") == "auto":
        inner = config.size("mamba_expand", 2) * config.size("hidden_size")
        config = config.with_values(mamba_d_head=inner // config.size("mamba_n_heads", 128))

    def blocks(name: str, index: int) -> tuple[Mixer, FeedForward]:
        attends = keys.layer_type(config, index, [keys.LINEAR, keys.FULL], keys.LINEAR) == keys.FULL
        mixer = _attention(config, name, rope) if attends else mamba.mixer(config, f"{name}.mamba", _scale(config))
        up, down = (f"{name}.shared_mlp.{part}_linear" for part in ("input", "output"))
        shared = llama.fused_feed_forward(config, up, down, config.size("shared_intermediate_size"), _scale(config))
        has_experts = config.size("num_local_experts", least=0)
        return mixer, replace(_mixture(config, name), shared=shared) if has_experts else shared

    return _decoder(config, blocks)


def _decoder(config: Config, blocks: Callable[[str, int], tuple[Mixer, FeedForward]]) -> Spec:
    if not (divisor := config.number("logits_scaling", 1)):
        raise UserError(f"{config.where}: logits_scaling must not be 0")
    spec = llama.decoder(config, lambda name, i: llama.layer(config, name, *blocks(name, i)), logit_scale=1 / divisor)
    return replace(spec, embedding_scale=config.number("embedding_multiplier", 1))


def _scale(config: Config) -> float:
    return config.number("residual_multiplier", 1)


def _attention(config: Config, layer: str, rope: Rope | None = None) -> Mixer:
    scores = config.number("attention_multiplier", 1)
    return llama.attention(config, f"{layer}.self_attn", score_scale=scores, output_scale=_scale(config), rope=rope)


def _mixture(config: Config, layer: str) -> Mixture:
    hidden, inner, block = config.size("hidden_size"), config.size("intermediate_size"), f"{layer}.block_sparse_moe"
    count = config.size("num_local_experts", most=experts.MOST)
    first = Linear(f"{block}.input_linear", (count, 2 * inner, hidden))
    second = Linear(f"{block}.output_linear", (count, hidden, inner))
    halves = slice(0, inner), slice(inner, 2 * inner)
    routed = Dense(
        up=MatrixSpec([[Part(first, rows, expert) for rows in halves] for expert in range(count)], gate="silu"),
        down=MatrixSpec([[Part(second, slice(0, hidden), expert)] for expert in range(count)]),
    )
    return experts.mixture(config, f"{block}.router.layer", routed, normalize=True, scale=_scale(config))
