"""The line that lists, waives and test-db files share: `[full:PLATFORM/]TESTS [WORD (argument)]...`."""

import re
from dataclasses import dataclass
from pathlib import Path

from treadle_common.errors import UserError
from treadle_common.text_files import read_text
from treadle_qualify.marks import get_sm_version

_WORDS = "SKIP|XFAIL|UNSTABLE|TIMEOUT|ISOLATION"
_ENCLOSED = r"""\[.*?\](?=[\s#]|$)|"[^"]*"|'[^']*'"""
# A `#` inside brackets, quotes or parentheses is text, so that a reason may be a URL.
_LINE = re.compile(
    rf"""(?:full:(?P<platform>[^/]+)/)?(?P<tests>(?:{_ENCLOSED}|[^\[#()"'])+?)"""
    rf"(?P<words>(?:[\s,]+(?:{_WORDS})(?:\s*\(.*?\))?)*)\s*(?:#.*)?",
    re.IGNORECASE,
)
_WORD = re.compile(rf"({_WORDS})(?:\s*\((.*?)\))?(?=[\s,]+(?:{_WORDS})(?![^\s,(])|$)", re.IGNORECASE)
_OPTIONS = ("-k", "-m", "--ignore", "--deselect")


@dataclass(frozen=True)
class Entry:
    """`names` are folders, files, classes, functions or tests, and `options` are pytest's, which narrow them."""

    where: str
    text: str
    names: tuple[str, ...]
    options: tuple[tuple[str, str], ...]
    words: dict[str, str]  # Each with its argument.


def read(path: Path, prefix: str | None) -> list[Entry]:
    lines = enumerate(read_text(path).split("\n"), 1)
    return [entry for number, line in lines if (entry := parse(line, f"{path}:{number}", prefix))]


def parse(line: str, where: str, prefix: str | None) -> Entry | None:
    """None for a comment, and for a line that is for another platform."""
    line = line.strip()
    if not line or line.startswith("#"):
        return None
    if line.startswith(("%", "<%")) or "${" in line.partition("#")[0]:
        raise UserError(f"{where}: Mako templates are not run; render the file first")
    match = _LINE.fullmatch(line)
    if not match or re.search(rf"\s(?:{_WORDS})(?:\s|$)", re.sub(_ENCLOSED, "", match["tests"]), re.IGNORECASE):
        raise UserError(
            f"{where}: cannot read {line!r}; write FILE::TEST or a folder, then any of "
            "SKIP (reason), XFAIL (reason), UNSTABLE (reason), TIMEOUT (minutes) and ISOLATION"
        )
    words = {word.upper(): argument.strip() for word, argument in _WORD.findall(match["words"])}
    if "TIMEOUT" in words and not (re.fullmatch(r"\d{1,6}(\.\d+)?", words["TIMEOUT"]) and float(words["TIMEOUT"])):
        raise UserError(f"{where}: TIMEOUT takes a number of minutes above 0, as in TIMEOUT (90)")
    if not _applies(match["platform"], prefix):
        return None
    return Entry(where, match["tests"], *_arguments(match["tests"], where), words)


def _arguments(tests: str, where: str) -> tuple[tuple[str, ...], tuple[tuple[str, str], ...]]:
    if not tests.startswith("unittest/") and not re.search(r"\s-", re.sub(_ENCLOSED, "", tests)):
        if re.search(r"::.*\s", re.sub(_ENCLOSED, "", tests)):
            raise UserError(f"{where}: cannot read what follows the test's name in {tests!r}")
        return (tests,), ()  # One name, whose folders may have spaces.
    names, options = [], []
    words = iter(re.findall(rf"(?:{_ENCLOSED}|\S)+", tests))
    for word in words:
        if not word.startswith("-"):
            names.append(word.strip("\"'"))
            continue
        option, _, value = word.partition("=")
        if option not in _OPTIONS or not (value := value or next(words, "")):
            raise UserError(f"{where}: cannot use {word}; a line takes {', '.join(_OPTIONS)}, each with a value")
        options.append((option, value[1:-1] if value[0] in "\"'" else value))
    return tuple(names), tuple(options)


def _applies(platform: str | None, prefix: str | None) -> bool:
    if platform is None:
        return True
    platform, prefix = platform.lower(), (prefix or "").lower()
    if re.fullmatch(r"sm\d+", platform):
        return platform == f"sm{get_sm_version()}"
    return platform in (prefix, prefix.partition("-")[0])
