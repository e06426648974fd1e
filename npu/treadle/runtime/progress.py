"""Progress bars for long work."""

import sys
from typing import Any

from tqdm import tqdm


def bar(description: str, total: int, unit: str, show: bool = True) -> "tqdm[Any]":
    """A bar on stderr that leaves nothing behind. Short work shows none, and a log file gets few updates."""
    delay, interval = (0.3, 0.1) if sys.stderr.isatty() else (5, 5)
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        delay=delay,
        mininterval=interval,
        disable=not show,
    )
