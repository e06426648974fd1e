"""The keys and tensor names of a Mamba-2 layer, as Granite spells them."""

import math

from treadle.config.json_file import Config
from treadle.model.families import llama
from treadle.model.layers.convolution import Convolution
from treadle.model.layers.mamba import Mamba
from treadle.model.parameters import Linear, MatrixSpec, VectorSpec
from treadle_common.errors import UserError


def mixer(config: Config, name: str, output_scale: float = 1.0) -> Mamba:
    hidden, heads, dim = config.size("hidden_size"), config.size("mamba_n_heads"), config.size("mamba_d_head")
    groups, size, bias = (
        config.size("mamba_n_groups"),
        config.size("mamba_d_state"),
        config.switch("mamba_proj_bias", False),
    )
    if heads % groups:
        raise UserError(f"{config.where}: {heads} Mamba heads cannot make {groups} equal groups")
    inner, channels = heads * dim, heads * dim + 2 * groups * size
    projections = Linear(f"{name}.in_proj", (inner + channels + heads, hidden), bias).split(inner, channels, heads)
    gates, xbc, time_steps = (MatrixSpec([[each]]) for each in projections)
    taps = config.size("mamba_d_conv", 4, least=2, most=16)
    return Mamba(
        heads=heads,
        dim=dim,
        groups=groups,
        state_size=size,
        output_gates=gates,
        xbc=xbc,
        time_steps=time_steps,
        time_step_limits=_limits(config),
        convolution=Convolution.named([f"{name}.conv1d"], channels, taps, config.switch("mamba_conv_bias", True)),
        log_decay=VectorSpec(f"{name}.A_log", (heads,)),
        decay_bias=VectorSpec(f"{name}.dt_bias", (heads,)),
        skip=VectorSpec(f"{name}.D", (heads,)),
        norm=llama.norm(config, f"{name}.norm.weight", inner),
        output=llama.matrix(f"{name}.out_proj", hidden, inner, bias, scale=output_scale),
    )


def _limits(config: Config) -> tuple[float, float]:
    """JSON has no infinity, so transformers writes an object for it."""
    stated = config.items("time_step_limit", object) or [0, math.inf]
    match [math.inf if each == {"__float__": "Infinity"} else each for each in stated]:
        case [int() | float() as least, int() | float() as most] if least <= most:
            return float(least), float(most)
    raise UserError(f"{config.where}: time_step_limit must be two numbers in rising order")
