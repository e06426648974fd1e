"""What `optimize` tried on each module, and what came of it."""

import dataclasses
import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

_VERSION = 1
_LONGEST_ACCEPTS = 110


@dataclass(frozen=True)
class Attempt:
    """One back end on one module. `error` and `seconds` are None unless it agreed with eager."""

    backend: str
    reason: str | None = None  # Why it was turned down.
    error: float | None = None
    seconds: float | None = None
    compile_seconds: float = 0.0


@dataclass(frozen=True)
class Report:
    """`str` gives a tree to read. Times are per call, as a geometric mean over the examples."""

    path: str
    module: str
    backend: str  # A back end's name, "eager", or "subtrees" where only descendants are compiled.
    error: float | None = None
    seconds: float | None = None
    eager_seconds: float | None = None
    accepts: str | None = None  # The calls that compiled code serves.
    note: str | None = None
    remembered: bool = False
    attempts: tuple[Attempt, ...] = ()
    children: tuple["Report", ...] = ()

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION} | dataclasses.asdict(self), indent=2)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        facts = [self.backend]
        if self.seconds is not None:
            facts.append(duration(self.seconds))
            if self.backend != "eager" and self.eager_seconds is not None:
                facts.append(f"{self.eager_seconds / self.seconds:.2f}x eager, largest error {self.error:.1g}")
        name = f"{self.path} ({self.module})" if self.path else self.module
        yield f"{name}: {', '.join(facts)}" + (" (remembered)" if self.remembered else "")

        details = [f"accepts {textwrap.shorten(self.accepts, _LONGEST_ACCEPTS)}"] if self.accepts else []
        details += [self.note] if self.note else []
        details += [f"not {attempt.backend}: {attempt.reason}" for attempt in self.attempts if attempt.reason]
        yield from (("│ " if self.children else "  ") + detail for detail in details)
        for child in self.children:
            first, rest = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            yield from ((rest if index else first) + line for index, line in enumerate(child._lines()))


def duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"
