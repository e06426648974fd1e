"""Test lists, which choose and order tests, and waives, which excuse them. Both have TensorRT-LLM's format."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from treadle_common.errors import UserError
from treadle_common.text_files import read_text
from treadle_qualify.marks import get_sm_version

_ACTIONS = "SKIP|XFAIL|UNSTABLE|TIMEOUT"
# A `#` inside the brackets or the parentheses is text, so that a reason may be a URL.
_LINE = re.compile(
    r"(?:full:(?P<platform>[^/]+)/)?(?P<name>[^\[#]*?::[^\s\[#]+(?:\[.*?\])?)"
    rf"(?:\s+(?P<action>{_ACTIONS})\s*(?:\((?P<argument>.*?)\))?)?\s*(?:#.*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Entry:
    where: str
    name: str
    action: str
    argument: str


def read(path: Path, prefix: str | None) -> list[Entry]:
    """The entries that apply to this platform."""
    entries = []
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        where = f"{path}:{number}"
        if line.startswith(("%", "<%")) or "${" in line.partition("#")[0]:
            raise UserError(f"{where}: Mako templates are not run; render the file first")
        if not (match := _LINE.fullmatch(line)):
            raise UserError(
                f"{where}: cannot read {line!r}; write FILE::TEST, then nothing or one of "
                "SKIP (reason), XFAIL (reason), UNSTABLE (reason) and TIMEOUT (minutes)"
            )
        entry = Entry(where, match["name"], (match["action"] or "").upper(), (match["argument"] or "").strip())
        if entry.action == "TIMEOUT" and not (
            re.fullmatch(r"\d{1,6}(\.\d+)?", entry.argument) and float(entry.argument)
        ):
            raise UserError(f"{where}: TIMEOUT takes a number of minutes above 0, as in TIMEOUT (90)")
        if re.search(rf"\)\s+(?:{_ACTIONS})\s*\(", entry.argument, re.IGNORECASE):
            raise UserError(f"{where}: a line takes one of SKIP, XFAIL, UNSTABLE and TIMEOUT; repeat the test's name")
        if _applies(match["platform"], prefix):
            entries.append(entry)
    return entries


def _applies(platform: str | None, prefix: str | None) -> bool:
    if platform is None:
        return True
    platform, prefix = platform.lower(), (prefix or "").lower()
    if re.fullmatch(r"sm\d+", platform):
        return platform == f"sm{get_sm_version()}"
    return platform in (prefix, prefix.partition("-")[0])


class Index:
    """Finds collected tests by name. A name may leave out leading folders, as upstream's leave out all above defs/."""

    def __init__(self, items: list[pytest.Item]) -> None:
        self._items: dict[str, list[pytest.Item]] = {}
        self._exact = {item.nodeid: item for item in items}
        for item in items:
            parts, test = item.path.parts, item.nodeid.partition("::")[2]
            for start in range(1, len(parts)):
                self._items.setdefault("/".join(parts[start:]) + "::" + test, []).append(item)

    def find(self, entry: Entry) -> pytest.Item | None:
        found = [self._exact[entry.name]] if entry.name in self._exact else self._items.get(entry.name, [])
        if len(set(found)) > 1:
            raise UserError(f"{entry.where}: {entry.name} may be {found[0].nodeid} or {found[1].nodeid}; say which")
        return found[0] if found else None

    def select(self, entries: list[Entry]) -> list[pytest.Item]:
        """The entries' tests, in order. A name that matches none is an error, or its test would silently never run."""
        chosen, unknown = [], []
        for entry in entries:
            if item := self.find(entry):
                chosen.append(item)
            else:
                close = difflib.get_close_matches(entry.name, self._exact, n=3)
                hint = f"; did you mean {' or '.join(close)}?" if close else ""
                unknown.append(f"{entry.where}: no collected test is named {entry.name}{hint}")
        if unknown:
            raise UserError("\n".join(unknown))
        return list(dict.fromkeys(chosen))
