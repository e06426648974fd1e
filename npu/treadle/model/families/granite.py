"""Granite with experts: four multipliers, and all of a layer's experts in two tensors."""

import dataclasses

from treadle.config.json_file import Config
from treadle.model.families import llama
from treadle.model.layers.dense import Dense
from treadle.model.parameters import Linear, MatrixSpec, Part
from treadle.model.spec import Layer, Spec
from treadle_common.errors import UserError


def granite_moe(config: Config) -> Spec:
    residual, scores = config.number("residual_multiplier", 1), config.number("attention_multiplier", 1)
    if not (divisor := config.number("logits_scaling", 1)):
        raise UserError(f"{config.where}: logits_scaling must not be 0")

    def make_layer(name: str, index: int) -> Layer:
        block = f"{name}.block_sparse_moe"
        attention = llama.attention(config, f"{name}.self_attn", score_scale=scores, output_scale=residual)
        mixture = llama.mixture(
            config, f"{block}.router.layer", _experts(config, block), normalize=True, scale=residual
        )
        return llama.layer(config, name, attention, mixture)

    spec = llama.decoder(config, make_layer, logit_scale=1 / divisor)
    return dataclasses.replace(spec, embedding_scale=config.number("embedding_multiplier", 1))


def _experts(config: Config, block: str) -> Dense:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    count = config.size("num_local_experts", most=llama.MOST_EXPERTS)
    first = Linear(f"{block}.input_linear", (count, 2 * inner, hidden))
    second = Linear(f"{block}.output_linear", (count, hidden, inner))
    halves = slice(0, inner), slice(inner, 2 * inner)
    return Dense(
        gated=MatrixSpec([[Part(first, rows, expert) for rows in halves] for expert in range(count)], gate="silu"),
        down=MatrixSpec([[Part(second, slice(0, hidden), expert)] for expert in range(count)]),
    )
