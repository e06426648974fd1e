"""Rotary position settings, in both of config.json's spellings, to frequencies."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from treadle.config.json_file import Config
from treadle_common.errors import UserError


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """For each pair that turns, in radians a position."""
    magnitude: float = 1.0
    """Multiplies the cosines and sines."""


def rope_settings(config: Config) -> Config:
    """`rope_parameters`, or the older `rope_scaling`, which leaves `rope_theta` outside."""
    return config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")


def read_rope(config: Config, dim: int, partial: bool = False) -> Rope:
    """With `partial`, the family may turn only the start of each head."""
    settings, context = rope_settings(config), config.size("max_position_embeddings", 2048)
    kind = settings.text("rope_type", settings.text("type", "default"))
    if kind.lower() not in _KINDS:
        raise UserError(f"{settings.where}: unknown RoPE kind {kind!r}; Treadle has {', '.join(_KINDS)}")
    share = settings.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    if not (share == 1 or (partial and share < 1)) or (dim := int(dim * share)) % 2 or not dim:
        raise UserError(f"{config.where}: RoPE must turn {'part of a' if partial else 'a whole'} head, of an even size")
    theta = settings.number("rope_theta", config.number("rope_theta", 10000))
    if theta <= 1 or settings.number("factor", 1) == 0:
        raise UserError(f"{config.where}: rope_theta must be above 1, and its scaling factor above 0")
    # In float32, as the models were trained: the last bit of a frequency is a visible angle at a late position.
    frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim)
    return _KINDS[kind.lower()](frequencies, settings, theta, context)


def _default(frequencies: torch.Tensor, settings: Config, theta: float, context: int) -> Rope:
    return Rope(tuple(frequencies.tolist()))


def _linear(frequencies: torch.Tensor, settings: Config, theta: float, context: int) -> Rope:
    return Rope(tuple((frequencies / settings.number("factor")).tolist()))


def _llama3(frequencies: torch.Tensor, settings: Config, theta: float, context: int) -> Rope:
    """Slows the pairs that turn few times in the original context, keeps those that turn often, and blends between."""
    turns = settings.size("original_max_position_embeddings", context) * frequencies / (2 * math.pi)
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    return Rope(tuple(torch.lerp(frequencies / settings.number("factor"), frequencies, kept).tolist()))


def _yarn(frequencies: torch.Tensor, settings: Config, theta: float, context: int) -> Rope:
    """As llama3, but it blends by a pair's index, and sharpens attention to make up for the longer context."""
    original, pairs = settings.size("original_max_position_embeddings", context), len(frequencies)
    factor = settings.number("factor", context / original)
    first, last = (
        pairs * math.log(original / (turns * 2 * math.pi)) / math.log(theta)
        for turns in (settings.number("beta_fast", 32) or 32, settings.number("beta_slow", 1) or 1)
    )
    if settings.switch("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs, dtype=torch.float32, device="cpu") - first) / (last - first or 0.001)).clamp(0, 1)
    own, all_dims = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    magnitude = yarn_gain(factor, own) / yarn_gain(factor, all_dims) if own and all_dims else yarn_gain(factor, 1)
    scaled = torch.lerp(frequencies, frequencies / factor, slowed)
    return Rope(tuple(scaled.tolist()), settings.number("attention_factor", magnitude))


def reach(config: Config) -> int:
    """The context that YaRN extends a model to, where config.json may still give the original."""
    settings, context = rope_settings(config), config.size("max_position_embeddings", 2048)
    if settings.text("rope_type", settings.text("type", "")).lower() != "yarn":
        return context
    original = settings.size("original_max_position_embeddings", context)
    return max(context, int(original * settings.number("factor", context / original)))


def yarn_gain(factor: float, strength: float) -> float:
    return 0.1 * strength * math.log(max(factor, 1)) + 1


_KINDS: dict[str, Callable[[torch.Tensor, Config, float, int], Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
