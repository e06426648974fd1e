"""The recipe's switches that this backend acts on."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from treadle.backends.ascend.scopes import Mode
from treadle_common.errors import UserError

_QUANT_MODES = ("A16W16", "A8W8")


@dataclass(frozen=True, kw_only=True)
class Switches:
    enable_multi_streams: bool = False
    enable_superkernel: bool = False
    enable_limit_core: bool = False
    enable_prefetch: bool = False
    enable_cache_compile: bool = False
    enable_static_kernel: bool = False
    enable_weight_nz: bool = False
    mm_quant_mode: str = "A16W16"
    gmm_quant_mode: str = "A16W16"
    output_path: str = ""

    @classmethod
    def read(cls, stated: Mapping[str, object]) -> "Switches":
        """Leaves the other switches to whoever acts on them."""
        values = {}
        for field in dataclasses.fields(cls):
            if (value := stated.get(field.name)) is None:
                continue
            if field.type is bool and not isinstance(value, int):
                raise UserError(f"{field.name} must be true or false, not {value!r}")
            if field.name.endswith("quant_mode") and (value := str(value).upper()) not in _QUANT_MODES:
                raise UserError(f"{field.name} must be {' or '.join(_QUANT_MODES)}, not {stated[field.name]!r}")
            values[field.name] = bool(value) if field.type is bool else str(value)
        return dataclasses.replace(cls(), **values)  # type: ignore[arg-type]

    def idle(self, mode: Mode) -> list[str]:
        """Those that are on and can do nothing, each with what it lacks."""
        needs = {
            "enable_superkernel": ("a graph mode", mode != "eager"),
            "enable_cache_compile": ("a graph mode", mode != "eager"),
            "enable_static_kernel": ("exe_mode npugraph_ex", mode == "npugraph_ex"),
            "enable_limit_core": ("enable_multi_streams", self.enable_multi_streams),
        }
        return [f"{name} needs {need}" for name, (need, met) in needs.items() if getattr(self, name) and not met]

    @property
    def cache_folder(self) -> Path:
        root = Path(self.output_path).expanduser() if self.output_path else Path.home() / ".cache" / "treadle"
        return root / "compile_cache"
