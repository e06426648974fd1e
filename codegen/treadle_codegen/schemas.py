"""Reads ATen's operator definitions with torchgen's parser, and says where a bad one stands."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torchgen
import yaml
from torchgen import gen
from torchgen.model import BackendIndex, DispatchKey, NativeFunction, NativeFunctionsGroup, SchemaKind

from treadle_common.errors import UserError
from treadle_common.text_files import read_text

WHEEL_SOURCE = Path(torchgen.__file__).parent / "packaged" / "ATen"

_NAME = re.compile(r"(\w+::)?[A-Za-z_]\w*(\.\w+)?", re.ASCII)


@dataclass(frozen=True)
class Schemas:
    """`total` counts the groups with an out variant and the functions that stand alone."""

    total: int
    groups: tuple[NativeFunctionsGroup, ...]
    views: tuple[NativeFunction, ...]
    functions: tuple[NativeFunction, ...]
    kernels: Mapping[DispatchKey, BackendIndex]


def load(source: Path) -> Schemas:
    """Parses `native/native_functions.yaml` and `native/tags.yaml` under `source`."""
    if not source.is_dir():
        raise UserError(f"{source} is not a folder; name the one that holds native/native_functions.yaml")
    path, tags_path = source / "native" / "native_functions.yaml", source / "native" / "tags.yaml"
    entries = _entries(path, "func")
    _check_names(path, entries)
    tag_entries = _entries(tags_path, "tag")
    with _located(tags_path, tag_entries, "tag", source):
        tags = gen.parse_tags_yaml_struct(tag_entries, str(tags_path))
    with _located(path, entries, "func", source):
        functions, kernels = gen.parse_native_yaml_struct(entries, tags, path=str(path))
        grouped = gen.get_grouped_native_functions(functions)
    return Schemas(
        total=len(grouped),
        groups=tuple(group for group in grouped if isinstance(group, NativeFunctionsGroup)),
        views=tuple(f for f in functions if f.is_view_op and f.func.kind() == SchemaKind.functional),
        functions=tuple(functions),
        kernels=kernels,
    )


class _Loader(gen.LineLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        try:
            return super().construct_mapping(node, deep)  # type: ignore[no-untyped-call]
        except AssertionError as error:
            # torchgen's complaint about a repeated key counts lines from zero.
            problem = str(error).partition(", line=")[0]
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error


def _entries(path: Path, key: str) -> list[dict[str, Any]]:
    text = read_text(path)
    try:
        entries = yaml.load(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        context = f" ({error.context} that starts on line {marks[-1]})" if error.context else ""
        raise UserError(f"{path}:{marks[0]}: broken YAML: {error.problem}{context}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: broken YAML: {_one_line(error)}") from error
    if not isinstance(entries, list):
        raise UserError(f"{path}:1: expected a list of entries that each start with `- {key}:`")
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise UserError(f"{path}: entry {number}, {_one_line(repr(entry))}, must start with `- {key}:`")
        if not isinstance(entry.get(key), str):
            raise UserError(f"{path}:{entry['__line__']}: this entry needs a `{key}:` with text after it")
    return entries


def _name(entry: dict[str, Any], key: str = "func") -> str:
    return str(entry[key]).partition("(")[0].strip()


def _check_names(path: Path, entries: list[dict[str, Any]]) -> None:
    """torchgen takes any text for a name, and names go into C++."""
    lines: dict[str, int] = {}
    for entry in entries:
        name, line = _name(entry).removeprefix("aten::"), entry["__line__"]
        if not _NAME.fullmatch(name):
            raise UserError(
                f"{path}:{line}: {name!r} is not an operator name; expected `name.overload(arguments) -> ...`"
            )
        if name in lines:
            raise UserError(f"{path}:{line}: {name} is defined twice; it is also on line {lines[name]}")
        lines[name] = line


@contextlib.contextmanager
def _located(path: Path, entries: list[dict[str, Any]], key: str, source: Path) -> Iterator[None]:
    """torchgen reports bad input with any exception, and adds `in FILE:LINE:` for a fault within one entry."""
    try:
        yield
    except Exception as error:
        message = str(error.args[0]) if error.args else type(error).__name__
        by_line = {entry["__line__"]: _name(entry, key) for entry in entries}
        if place := re.search(rf"\s*in {re.escape(str(path))}:(\d+):", message):
            message, line = message[: place.start()], int(place[1])
        else:
            # A fault between entries: the first operator that the message names is the place to look.
            lines = {name: line for line, name in by_line.items()}
            named = re.findall(r"^[\w.]+|[\w.]+(?=\()|(?<=')[\w.]+(?=')", message)
            line = next((lines[word] for word in named if word in lines), 0)
        where = f"{path}:{line}: {by_line[line]}" if line else str(path)
        raise UserError(f"{where}: {_one_line(message)}{_torchgen_advice(source)}") from error


def _torchgen_advice(source: Path) -> str:
    """The schema language changes between releases, and each torchgen reads only its own."""
    # Both a checkout's aten/src/ATen and a wheel's torchgen/packaged/ATen lie three levels below their torchgen.
    root = (source / "../../..").resolve()
    ours, theirs = _torch_version(WHEEL_SOURCE.parents[2]) or "another version", _torch_version(root)
    if theirs == ours:
        return ""
    advice = f". The torchgen in use is from torch {ours}; "
    if not theirs:
        return advice + "if the folder is from another version, put that version's torchgen first on PYTHONPATH"
    advice += f"this folder is from torch {theirs} and needs that version's torchgen: "
    if (root / "torchgen").is_dir():
        return advice + f"run again with PYTHONPATH={shlex.quote(str(root))}"
    return advice + "install that torch, or put its checkout first on PYTHONPATH"


def _torch_version(root: Path) -> str | None:
    """The release, such as 2.8.0, of the torch checkout or installation in `root`."""
    for path in (root / "version.txt", root / "torch" / "version.py"):
        if path.is_file() and (match := re.search(r"\d+\.\d+\.\d+", read_text(path))):
            return match[0]
    return None


def _one_line(message: object) -> str:
    text = " ".join(str(message).split())
    return text if len(text) <= 240 else text[:240] + "..."
