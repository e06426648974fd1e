"""Text to typed values. A value's type comes from its key, so `"8"`, `1e-5`, `010` and `950` hold no surprises."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?")
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Kind:
    expected: str
    """Ends the sentence "... must be"."""
    parse: Callable[[str], object]
    """None for text that is not of this kind."""
    takes_lists: bool = False
    takes_sections: bool = False


def whole(least: int, most: int = (1 << 63) - 1) -> Kind:
    def parse(text: str) -> int | None:
        if not _NUMBER.fullmatch(text):
            return None
        value = Decimal(text)
        return int(value) if least <= value <= most and value == int(value) else None

    bounds = f" from {least} to {most}" if most < 1 << 62 else f", {least} or more" if least >= -1 else " of 64 bits"
    return Kind(f"a whole number{bounds}", parse)


def number(bounds: str, allows: Callable[[float], bool]) -> Kind:
    def parse(text: str) -> float | None:
        value = float(text) if _NUMBER.fullmatch(text) else math.nan
        return value if math.isfinite(value) and allows(value) else None

    return Kind(f"a number{bounds}", parse)


def choice(*choices: str) -> Kind:
    by_spelling = {name.lower(): name for name in choices}
    return Kind(f"one of {', '.join(choices)}", lambda text: by_spelling.get(text.lower()))


def _level(text: str) -> int | None:
    return 2 if text == "2" else _TRUTHS.get(text.lower())


def _anything(text: str) -> object:
    if text.isdecimal() and len(text) < 19:
        return int(text)
    return float(text) if _NUMBER.fullmatch(text) else _TRUTHS.get(text.lower(), text)


TEXT = Kind("text", str)
BOOL = Kind("true or false", lambda text: _TRUTHS.get(text.lower()))
LEVEL = Kind("true, false, 0, 1 or 2", _level)
LIST = Kind("a list", lambda text: tuple(re.findall(r"""[^\s,\[\]"']+""", text)), takes_lists=True)
ANYTHING = Kind("a value, or a list or section of values", _anything, takes_lists=True, takes_sections=True)
