"""A GGUF file's keys, and where its tensors lie.

The `gguf` package's reader makes several arrays for each token, which takes seconds, and believes every count.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import xxhash

from treadle.config.json_file import Config
from treadle.weights.gguf.names import part_names
from treadle_common.errors import UserError

_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    path: Path
    type: str
    shape: tuple[int, ...]
    span: slice


@dataclass(frozen=True)
class Header:
    path: Path
    keys: Config
    tensors: dict[str, Entry]
    digest: str
    """Of the keys."""


def read_header(path: Path) -> Header:
    """Of all the parts of a split file, whichever of them `path` names."""
    parts = []
    for name in part_names(path.name):
        if not path.with_name(name).exists():
            raise UserError(
                f"{path.with_name(name)} is missing; all {len(part_names(path.name))} parts must lie together"
            )
        parts.append(_read_part(path.with_name(name)))
    for index, part in enumerate(parts):
        place = part.keys.size("split.no", 0, least=0), max(part.keys.size("split.count", 1, least=0), 1)
        if place != (index, len(parts)):
            usual = f"NAME-{place[0] + 1:05}-of-{place[1]:05}.gguf"
            raise UserError(f"{part.path} is part {place[0] + 1} of {place[1]}, and must be called {usual}")
    first, tensors = parts[0], {name: entry for part in parts for name, entry in part.tensors.items()}
    if (count := first.keys.size("split.tensors.count", len(tensors), least=0)) != len(tensors):
        raise UserError(f"the parts of {first.path} hold {len(tensors)} tensors, not {count}; fetch them again")
    return Header(first.path, first.keys, tensors, first.digest)


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise UserError(f"{path} is not a GGUF file; fetch it again")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}") from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, 4

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            raise UserError(f"{self._path} has GGUF version {version}; Treadle reads 2 and 3, little-endian")
        tensor_count, key_count = self._count(24), self._count(13)
        values: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name(values)
            values[key] = self._value(key)
        keys, digest = Config(values, str(self._path)), xxhash.xxh3_128_hexdigest(self._data[: self._at])
        listed: dict[str, tuple[list[int], int, int]] = {}
        for _ in range(tensor_count):
            name = self._new_name(listed)
            if not 1 <= (dimensions := self._number("I")) <= 4:
                raise self._damaged(f"{name} has {dimensions} dimensions")
            listed[name] = self._numbers("Q", dimensions), self._number("I"), self._number("Q")
        start = self._at + -self._at % keys.size("general.alignment", 32)
        return Header(
            self._path, keys, {name: self._entry(name, *each, start) for name, each in listed.items()}, digest
        )

    def _entry(self, name: str, sizes: list[int], type_id: int, offset: int, start: int) -> Entry:
        if type_id not in gguf.GGML_QUANT_SIZES:
            raise UserError(f"{self._path}: {name} has type {type_id}, unknown to the gguf package; use another file")
        kind = gguf.GGMLQuantizationType(type_id)
        block, size = gguf.GGML_QUANT_SIZES[kind]
        if 0 in sizes or sizes[0] % block:
            raise self._damaged(f"{name} is {kind.name} of shape {sizes[::-1]}")
        end = start + offset + math.prod(sizes) // block * size
        if end > len(self._data):
            raise self._damaged(f"{name} ends at byte {end:,} of {len(self._data):,}")
        return Entry(self._path, kind.name, tuple(sizes[::-1]), slice(start + offset, end))

    def _new_name(self, seen: dict[str, Any]) -> str:
        (name,) = self._strings(1)
        if name in seen or not re.fullmatch(r"[^\0-\x1f]{1,1000}", name):
            raise self._damaged(f"the name {name[:80]!r} is repeated or malformed")
        return name

    def _value(self, key: str) -> Any:
        is_array = (kind := self._number("I")) == _ARRAY
        kind = self._number("I") if is_array else kind
        if kind != _STRING and kind not in _NUMBERS:
            raise self._damaged(f"{key} has values of type {kind}")
        count = self._count(8 if kind == _STRING else 1) if is_array else 1
        values = self._strings(count) if kind == _STRING else self._numbers(_NUMBERS[kind], count)
        return values if is_array else values[0]

    def _count(self, least_bytes: int) -> int:
        count = self._number("Q")
        self._need(count * least_bytes)
        return count

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> list[Any]:
        self._need(size := count * struct.calcsize(code))
        self._at += size
        return list(struct.unpack_from(f"<{count}{code}", self._data, self._at - size))

    def _strings(self, count: int) -> list[str]:
        """In one loop with no calls of its own, since a vocabulary has hundreds of thousands."""
        data, at, size, strings = self._data, self._at, len(self._data), []
        for _ in range(count):
            end = at + 8 + (_LENGTH.unpack_from(data, at)[0] if at + 8 <= size else 0)
            if end > size:
                self._need(end - self._at)
            strings.append(data[at + 8 : end].decode(errors="replace"))
            at = end
        self._at = at
        return strings

    def _need(self, size: int) -> None:
        if self._at + size > len(self._data):
            raise self._damaged(f"its header claims {self._at + size:,} bytes of {len(self._data):,}")

    def _damaged(self, symptom: str) -> UserError:
        return UserError(f"{self._path} is truncated or damaged ({symptom}); fetch it again")
