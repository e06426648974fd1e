"""Rotary position settings, in both of config.json's spellings, to frequencies."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from treadle.config.json_file import Config
from treadle_common.errors import UserError

_ORIGINAL = "original_max_position_embeddings"
# Text has one position on all three axes of a multimodal RoPE, so the `mrope` keys change nothing.
_COMMON_KEYS = (
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    _ORIGINAL,
    "mrope_section",
    "mrope_interleaved",
)
_WITHOUT_EFFECT = ("factor", 1), ("extrapolation_factor", 1), ("finetuned", True)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """For each pair that turns, in radians a position."""
    magnitude: float = 1.0
    """Multiplies the cosines and sines."""
    short: "tuple[int, Rope] | None" = None
    """LongRoPE's original context, and what serves in a context no longer than that."""

    def within(self, context: int) -> "Rope":
        return self.short[1] if self.short and context <= self.short[0] else self


def no_rope(dim: int = 2) -> Rope:
    """Pairs that stand still, for a layer that has no positions."""
    return Rope((0.0,) * (dim // 2))


def rope_settings(config: Config) -> Config:
    """`rope_parameters`, or the older `rope_scaling`, which leaves `rope_theta` outside."""
    settings = config.section("rope_scaling" if config.section("rope_scaling").values else "rope_parameters")
    return settings.with_values(**{_ORIGINAL: config.size(_ORIGINAL)}) if _ORIGINAL in config else settings


def _kind(settings: Config) -> str:
    kind = settings.text("rope_type", settings.text("type", "default")).lower()
    return "longrope" if kind == "su" else kind  # Its first name.


def _check_keys(config: Config, settings: Config, kind: str) -> None:
    if kind not in _KINDS:
        raise UserError(f"{settings.where}: unknown RoPE kind {kind!r}; Treadle has {', '.join(_KINDS)}")
    for key, value in settings.values.items():
        if key not in (*_COMMON_KEYS, *_KINDS[kind][1]) and (key, value) not in _WITHOUT_EFFECT:
            settings.object_to(f"Treadle's {kind} RoPE has no {key}; remove it if the model needs none")
    in_force = settings.over(config).with_defaults(rope_theta=10000).values
    for key, value in config.section("rope_parameters").values.items():
        if value not in (in_force.get(key), kind, "default"):
            config.object_to(f"rope_scaling hides the {key} of rope_parameters; merge the two")


def read_rope(config: Config, dim: int, partial: bool = False) -> Rope:
    """With `partial`, the family may turn only the start of each head."""
    settings, context = rope_settings(config), config.size("max_position_embeddings", 2048)
    _check_keys(config, settings, kind := _kind(settings))
    share = settings.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    if kind == "proportional":  # Every pair has its usual place, and those past the share stand still.
        settings, share = settings.with_values(partial_rotary_factor=share), 1
    if not (share == 1 or (partial and share < 1)) or (dim := int(dim * share)) % 2 or not dim:
        raise UserError(f"{config.where}: RoPE must turn {'part of a' if partial else 'a whole'} head, of an even size")
    theta = settings.number("rope_theta", config.number("rope_theta", 10000))
    if theta <= 1 or settings.number("factor", 1) == 0:
        raise UserError(f"{config.where}: rope_theta must be above 1, and its scaling factor above 0")
    # In float32, as the models were trained: the last bit of a frequency is a visible angle at a late position.
    frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim)
    return _KINDS[kind][0](frequencies, settings, theta, context)


def rope_of_layer_type(config: Config, settings: Config, theta: float, dim: int, partial: bool = False) -> Rope:
    """For a family whose kinds of layer each have their own `settings`."""
    own = config.with_values(rope_scaling=None, rope_parameters=settings.values, rope_theta=theta, **{_ORIGINAL: None})
    return read_rope(own, dim, partial)


def _default(frequencies: torch.Tensor, settings: Config, theta: float, context: int) -> Rope:
    return Rope(tuple(frequencies.tolist()))


def _linear(frequencies: torch.Tensor, settings: Config, theta: float, context: int) -> Rope:
    return Rope(tuple((frequencies / settings.number("factor")).tolist()))


def _proportional(frequencies: torch.Tensor, settings: Config, theta: float, context: int) -> Rope:
    frequencies[int(settings.number("partial_rotary_factor") * len(frequencies)) :] = 0
    return Rope(tuple((frequencies / settings.number("factor", 1)).tolist()))


def _longrope(frequencies: torch.Tensor, settings: Config, theta: float, context: int) -> Rope:
    """Slows each pair by a factor of its own, from one list in the original context and from another beyond it."""
    original, pairs = settings.size(_ORIGINAL, context, least=2), len(frequencies)
    gain = (1 + math.log(max(settings.number("factor", context / original), 1)) / math.log(original)) ** 0.5
    powers = theta ** (torch.arange(pairs, dtype=torch.float32, device="cpu") / pairs)

    def slowed(key: str) -> Rope:
        factors = settings.items(key, object)
        if len(factors) != pairs or not all(isinstance(each, int | float) and each > 0 for each in factors):
            raise UserError(f"{settings.where}: {key} must be a list of {pairs} numbers above 0")
        own = 1 / (powers.new_tensor(factors) * powers)
        return Rope(tuple(own.tolist()), settings.number("attention_factor", gain))

    return replace(slowed("long_factor"), short=(original, slowed("short_factor")))


def _llama3(frequencies: torch.Tensor, settings: Config, theta: float, context: int) -> Rope:
    """Slows the pairs that turn few times in the original context, keeps those that turn often, and blends between."""
    turns = settings.size(_ORIGINAL, context) * frequencies / (2 * math.pi)
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    return Rope(tuple(torch.lerp(frequencies / settings.number("factor"), frequencies, kept).tolist()))


def _yarn(frequencies: torch.Tensor, settings: Config, theta: float, context: int) -> Rope:
    """As llama3, but it blends by a pair's index, and sharpens attention to make up for the longer context."""
    original, pairs = settings.size(_ORIGINAL, context), len(frequencies)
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
    return Rope(
        tuple(scaled.tolist()), settings.number("attention_factor", magnitude * settings.number("attn_factor", 1))
    )


def reach(config: Config) -> int:
    """The context that YaRN extends a model to, where config.json may still give the original."""
    settings, context = rope_settings(config), config.size("max_position_embeddings", 2048)
    if _kind(settings) != "yarn":
        return context
    original = settings.size(_ORIGINAL, context)
    return max(context, int(original * settings.number("factor", context / original)))


def yarn_gain(factor: float, strength: float) -> float:
    return 0.1 * strength * math.log(max(factor, 1)) + 1


_YARN_KEYS = "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor", "attn_factor"
# Each kind, and the keys of its own.
_KINDS: dict[str, tuple[Callable[[torch.Tensor, Config, float, int], Rope], tuple[str, ...]]] = {
    "default": (_default, ()),
    "dynamic": (_default, ("factor",)),  # It scales only past max_position_embeddings, where the context ends.
    "linear": (_linear, ("factor",)),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "longrope": (_longrope, ("factor", "attention_factor", "short_factor", "long_factor")),
    "proportional": (_proportional, ("factor",)),
    "yarn": (_yarn, ("factor", *_YARN_KEYS)),
}
