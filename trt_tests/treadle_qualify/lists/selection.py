"""Applies lists, waives and --regexp to the collected tests."""

import difflib
import functools
import re
from collections.abc import Sequence
from pathlib import Path

import pytest
from _pytest.mark.expression import Expression

from treadle_common.errors import UserError
from treadle_qualify import options
from treadle_qualify.lists import database, isolation, lines
from treadle_qualify.lists.lines import Entry


def choose(config: pytest.Config, items: list[pytest.Item], skipped_files: Sequence[Path]) -> list[pytest.Item]:
    """The tests to run, in order and marked."""
    index, prefix = _Index(config.rootpath, items), options.value(config, "--test-prefix")
    test_list, match = options.path(config, "--test-list"), options.value(config, "--test-db-match")
    entries = []
    if test_list and test_list.suffix.lower() in (".yml", ".yaml"):
        entries = database.read(test_list, prefix, match)
    elif match:
        raise UserError("--test-db-match needs a --test-list that is a .yml file")
    elif test_list:
        entries = lines.read(test_list, prefix)
    if test_list:
        items = index.select(entries, skipped_files)
    if waives := options.path(config, "--waives-file"):
        entries += lines.read(waives, prefix)
    for entry in entries:
        for item in index.find(entry) if entry.words else ():
            _mark(item, entry)
    try:
        pattern = re.compile(options.value(config, "--regexp") or "")
    except re.error as error:
        raise UserError(f"--regexp is not a regular expression: {error}") from None
    return isolation.prepare(config, [item for item in items if pattern.search(item.nodeid)])


def _mark(item: pytest.Item, entry: Entry) -> None:
    for word, argument in entry.words.items():
        if word == "SKIP":
            item.add_marker(pytest.mark.skip(reason=argument or entry.where))
        elif word == "TIMEOUT":
            item.stash[options.MINUTES] = float(argument)
        elif word == "ISOLATION":
            item.stash[isolation.GROUP] = entry.text
        else:
            item.add_marker(pytest.mark.xfail(reason=argument or entry.where, strict=False))


class _Index:
    """Finds collected tests by name. A name may leave out leading folders, as upstream's leave out all above defs/."""

    def __init__(self, root: Path, items: list[pytest.Item]) -> None:
        self._root, self._ids = root.parts, [item.nodeid for item in items]
        self._items: dict[str, dict[tuple[str, ...], list[pytest.Item]]] = {}  # By name, then by the folders left out.
        for item in items:
            parts, test = item.path.parts, item.nodeid.partition("::")[2]
            scopes = test.partition("[")[0].split("::")
            inner = {test, *("::".join(scopes[: end + 1]) for end in range(len(scopes)))}
            for start in range(1, len(parts)):
                paths = ["/".join(parts[start : end + 1]) for end in range(start, len(parts))]
                for name in (*paths, *(f"{paths[-1]}::{scope}" for scope in inner)):
                    self._items.setdefault(name, {}).setdefault(parts[:start], []).append(item)

    def find(self, entry: Entry) -> list[pytest.Item]:
        found = [item for name in entry.names for item in self._named(name, entry)]
        for option, value in entry.options:
            if option in ("-k", "-m"):
                try:
                    expression = Expression.compile(value)
                except Exception as error:  # Its type depends on pytest's version.
                    raise UserError(f"{entry.where}: cannot read {option} {value!r}: {error}") from None
                found = [item for item in found if expression.evaluate(functools.partial(_has, item, option))]
            else:
                left_out = set(self._named(value, entry))
                found = [item for item in found if item not in left_out]
        return found

    def select(self, entries: list[Entry], skipped_files: Sequence[Path]) -> list[pytest.Item]:
        """The entries' tests, in order. A name that matches none is an error, or its test would silently never run."""
        chosen, unknown = [], []
        for entry in entries:
            chosen += (found := self.find(entry))
            absent = [name for name in entry.names if not self._named(name, entry)]
            if not (found or absent):
                unknown.append(f"{entry.where}: no collected test matches {entry.text}")
            for name in absent:
                if not any(f"/{_tidy(name).partition('::')[0]}/" in f"{file}/" for file in skipped_files):
                    unknown.append(f"{entry.where}: no collected test is named {name}{self._hint(name)}")
        if unknown:
            raise UserError("\n".join(unknown))
        return list(dict.fromkeys(chosen))

    def _named(self, name: str, entry: Entry) -> list[pytest.Item]:
        places = self._items.get(_tidy(name), {})
        if len(places) > 1 and self._root not in places:
            one, other, *_ = (Path(*folders, name) for folders in places)
            raise UserError(f"{entry.where}: {name} may be {one} or {other}; say which")
        return places.get(self._root) or next(iter(places.values()), [])

    def _hint(self, name: str) -> str:
        if name.startswith("unittest/") and "unittest" not in self._items:
            return "; give pytest the unittest folder too"
        close = difflib.get_close_matches(name, self._ids, n=3)
        return f"; did you mean {' or '.join(close)}?" if close else ""


def _has(item: pytest.Item, option: str, word: str, /, **arguments: object) -> bool:
    """What one word of an expression means to pytest's -k or -m."""
    if option == "-k":
        return any(word.lower() in keyword.lower() for keyword in item.keywords)
    return any(arguments.items() <= mark.kwargs.items() for mark in item.iter_markers(word))


def _tidy(name: str) -> str:
    return name.removeprefix("./").removesuffix("/")
