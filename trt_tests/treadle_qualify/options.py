"""The plugin's options. Many projects have an --output-dir of their own, so a name is taken only if it is free."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

MINUTES = pytest.StashKey[float]()  # A test's TIMEOUT.

# Each option's spellings, what it takes, and its help.
_OPTIONS = (
    (("--require-hardware",), None, "fail a test whose hardware is missing, and a run in which no test passed"),
    (("--datasets-root",), "DIR", "the folder of summarize.jsonl and other data sets"),
    (("--test-list", "-F"), "FILE", "run only this file's tests, in its order"),
    (("--test-db-match",), "KEY=VALUE,...", "values for the conditions of a --test-list that is test-db YAML"),
    (("--waives-file", "-S"), "FILE", "skip or excuse this file's tests"),
    (("--test-prefix", "-P"), "NAME", "the platform, for lines that start with full:NAME/"),
    (("--regexp", "-R"), "PATTERN", "run only the tests whose names match"),
    (("--workspace", "--ws"), "DIR", "where checkpoints and engines go, and conversions are kept"),
    (("--output-dir", "-O"), "DIR", "where results.xml and each qualification's report go"),
)


def add(parser: pytest.Parser, arguments: Sequence[str] | None = None) -> None:
    """Adds the spellings that are free. Given `arguments`, only those that occur there: a conftest that is loaded
    during collection may still want the others.
    """
    groups = [parser._anonymous, *parser._groups]  # pytest has no public list of its options.
    taken = {name for group in groups for option in group.options for name in option.names()}
    if arguments is not None and not {"-h", "--help"} & set(arguments):
        typed = {word.partition("=")[0] if word.startswith("--") else word[:2] for word in arguments}
        taken |= {spelling for spellings, _, _ in _OPTIONS for spelling in spellings} - typed
    for spellings, metavar, text in _OPTIONS:
        if free := [spelling for spelling in spellings if spelling not in taken]:
            kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
            group = parser.getgroup("treadle_qualify", "qualifying inference engines")
            group.addoption(*free, dest=_destination(spellings[0]), help=text, **kind)


def value(config: pytest.Config, option: str) -> Any:
    return config.getoption(_destination(option), None)


def path(config: pytest.Config, option: str) -> Path | None:
    given = value(config, option)
    return config.invocation_params.dir / Path(given).expanduser() if given else None


def _destination(option: str) -> str:
    return "qualify" + option[1:].replace("-", "_")
