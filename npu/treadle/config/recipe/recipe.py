"""What a recipe asks for, whichever layout it came in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from treadle.config.options import Dtype, ExeMode
from treadle.config.plan import Plan
from treadle.config.recipe.keys import BY_NAME

_ASCEND_SWITCHES = (
    "enable_multi_streams",
    "enable_superkernel",
    "enable_limit_core",
    "enable_prefetch",
    "enable_cache_compile",
    "enable_static_kernel",
    "enable_weight_nz",
    "mm_quant_mode",
    "gmm_quant_mode",
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A field is None unless the file or `--set` states it, so that flags and Treadle's defaults can be merged in."""

    plan: Plan = field(default_factory=Plan)
    model_name: str | None = None
    """Only a label: the architecture comes from config.json."""
    model_path: str | None = None
    draft_model_path: str | None = None
    exe_mode: ExeMode | None = None
    dtype: Dtype | None = None
    output_path: str | None = None
    next_n: int | None = None
    max_new_tokens: int | None = None
    batch_size: int | None = None
    """Over all ranks."""
    input_max_len: int | None = None
    max_prefill_tokens: int | None = None
    """Never 0: a stated 0, which leaves the budget to the runtime, is None too."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    mem_fraction_static: float | None = None
    tokenizer_mode: Literal["default", "chat"] | None = None
    with_ckpt: bool = True
    enable_profiler: bool = False
    micro_batch_mode: int = 0
    switches: Mapping[str, object] = field(default_factory=dict)
    """Every other stated key, typed, under its name in keys.py."""

    @property
    def requests_a_rank(self) -> int | None:
        """The most that a rank decodes at once. Context parallelism, which is for prefill, does not change it."""
        return self.batch_size and -(-self.batch_size // self.plan.replicas)

    def not_acted_on(self, device: str) -> list[str]:
        """The stated switches that ask for something which does not happen on `device`: cpu, cuda or npu."""
        asked = [
            name for name, value in self.switches.items() if name not in BY_NAME or not BY_NAME[name].is_idle(value)
        ]
        if device == "cpu" and self.mem_fraction_static is not None:
            asked.append("mem_fraction_static")
        acted_on = set(_ASCEND_SWITCHES if device == "npu" else ())
        if "enable_multi_streams" not in asked:  # There are then no streams to divide the cores between.
            acted_on.discard("enable_limit_core")
        return sorted(set(asked) - acted_on)
