"""A checkpoint's JSON files, read with errors that name the file and the key."""

import functools
import json
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from treadle_common.errors import UserError
from treadle_common.text_files import read_text

Text = TypeVar("Text", bound=str)

MANIFEST_FILE = "treadle.json"
_warn_once = functools.cache(logging.getLogger("treadle").warning)


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold a JSON object")
    return document


def levels(value: Any) -> Iterator[list[Any]]:
    """The objects and arrays of a JSON value, outermost first, one depth at a time."""
    level = [value]
    while containers := [each for each in level if isinstance(each, (dict, list))]:
        yield containers
        level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]


class Config:
    """config.json, or an object inside it. A key that is null counts as absent, and one with no default is required."""

    def __init__(self, values: dict[str, Any], where: str, is_converted: bool = False) -> None:
        self.where, self._is_converted = where, is_converted
        self._stated = values
        self.values = {key: value for key, value in values.items() if value is not None}

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "Config":
        return cls(read_json(path, optional), str(path), (path.parent / MANIFEST_FILE).exists())

    def with_defaults(self, **defaults: Any) -> "Config":
        """Fills in the keys that the file does not state. One that is null stays absent."""
        return Config(defaults | self._stated, self.where, self._is_converted)

    def with_values(self, **values: Any) -> "Config":
        return Config(self._stated | values, self.where, self._is_converted)

    def over(self, other: "Config") -> "Config":
        """With the keys of `other` that this one lacks."""
        return Config(other.values | self.values, self.where, self._is_converted)

    def object_to(self, problem: str) -> None:
        """Refuses what an earlier release let pass. What that release converted must still open, and gets a warning."""
        if not self._is_converted:
            raise UserError(f"{self.where}: {problem}")
        _warn_once(f"{self.where}: {problem}")

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 40) -> int:
        value = self.number(key, default)
        if not least <= value <= most or value != int(value):
            raise self._wrong(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self._wrong(key, "a number, 0 or more")
        return float(value)

    def switch(self, key: str, default: bool) -> bool:
        if (value := self._get(key, default)) not in (True, False):
            raise self._wrong(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self._get(key, default), str):
            raise self._wrong(key, "a string")
        return value

    def choice(self, key: str, choices: Sequence[Text]) -> Text:
        if (value := self.text(key)) not in choices:
            raise self._wrong(key, " or ".join(choices))
        return choices[choices.index(value)]

    def items(self, key: str, kind: type) -> list[Any]:
        """A list, a lone value or nothing, as a list."""
        value = self._get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(item, kind) for item in values):
            raise self._wrong(key, f"a list of {kind.__name__}")
        return values

    def section(self, key: str) -> "Config":
        if not isinstance(value := self._get(key, {}), dict):
            raise self._wrong(key, "an object")
        return Config(value, f"{self.where}: {key}", self._is_converted)

    def _get(self, key: str, default: Any) -> Any:
        if default is None and key not in self.values:
            raise UserError(f"{self.where}: {key} is missing")
        return self.values.get(key, default)

    def _wrong(self, key: str, expected: str) -> UserError:
        return UserError(f"{self.where}: {key} must be {expected}, not {json.dumps(self.values.get(key))}")
