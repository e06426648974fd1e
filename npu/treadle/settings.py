"""How a model is run and how its tokens are chosen, as frozen dataclasses that check themselves."""

import math
import numbers
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

from treadle.parallel.plan import Plan
from treadle_common.errors import UserError

Quant = Literal["auto", "none", "int8", "int4"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Device = Literal["auto", "cpu", "cuda", "npu"]
BackendName = Literal["auto", "cpu", "cuda", "ascend", "reference"]
ExeMode = Literal["auto", "replay", "eager", "ge_graph", "npugraph_ex", "acl_graph"]
DrafterName = Literal["auto", "mtp", "model", "lookup"]

MOST_DRAFTS = 64


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose tokens, and when to stop. The default is greedy decoding."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_k: int = 0
    """Keeps this many of the likeliest tokens; 0 keeps all."""
    top_p: float = 1.0
    """Then keeps the fewest likeliest tokens that hold this share of the probability."""
    seed: int | None = None
    """With a seed, a prompt always gets the same tokens. Without, each prompt draws its own."""
    stop: Sequence[str] = ()
    """Strings that end the text, and are left out of it."""
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        _check_integer("max_new_tokens", self.max_new_tokens, minimum=1)
        _check_integer("top_k", self.top_k, minimum=0)
        if self.seed is not None:
            _check_integer("seed", self.seed)
        if not (isinstance(self.temperature, numbers.Real) and 0 <= self.temperature < math.inf):
            raise UserError(f"temperature must be a finite number, 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, numbers.Real) and 0 <= self.top_p <= 1):
            raise UserError(f"top_p must be from 0 to 1, not {self.top_p!r}")
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        if not all(isinstance(text, str) and text for text in self.stop):
            raise UserError(f"each stop string must be text that is not empty, not {self.stop!r}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`LLM`'s keywords, and then what only a recipe can set."""

    quant: Quant = "auto"
    dtype: Dtype = "auto"
    device: Device = "auto"
    backend: BackendName = "auto"
    exe_mode: ExeMode = "replay"
    threads: int | None = None
    max_context: int | None = None
    kv_cache_bytes: int | None = None
    max_batch_size: int = 64
    max_step_tokens: int = 512
    next_n: int = field(default=0, metadata={"minimum": 0})
    drafter: DrafterName = "auto"
    draft_model_path: str | os.PathLike[str] | None = None

    plan: Plan = field(default_factory=Plan)
    micro_batches: bool = False
    random_weights: bool = False
    prompt_cap: int | None = None
    """Longer prompts are cut."""
    memory_fraction: float = 0.85
    """Of an accelerator's free memory, for weights and cache."""
    trace_folder: Path | None = None
    chat: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    """For a call that states none."""
    unused: Sequence[str] = ()
    """The switches that were asked for, and have no effect."""
    switches: Mapping[str, object] = field(default_factory=dict)
    """A recipe's feature switches, under their own names."""

    def __post_init__(self) -> None:
        for each in fields(self):
            name, hint = each.name, each.type
            value, choices = getattr(self, name), typing.get_args(hint)
            if typing.get_origin(hint) is Literal:
                if value not in choices:
                    raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
            elif int in (hint, *choices) and (value is not None or hint is int):
                _check_integer(name, value, minimum=each.metadata.get("minimum", 1))
        if self.next_n > MOST_DRAFTS:
            raise UserError(f"next_n must be at most {MOST_DRAFTS}, not {self.next_n}")


def _check_integer(name: str, value: object, minimum: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UserError(f"{name} must be a whole number, not {value!r}")
    if minimum is not None and int(value) < minimum:
        raise UserError(f"{name} must be at least {minimum}, not {value}")
