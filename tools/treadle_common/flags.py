"""Command-line flags, declared as the fields of a frozen dataclass and parsed by absl.

    @dataclass(frozen=True, kw_only=True)
    class Options:
        model: str = flag("A hub name or a folder.", metavar="NAME")
        threads: int | None = flag("How many threads.", default=None, minimum=1)

A field may be a bool, int, float, str, Path or Literal of strings; any of those `| None`; a `tuple[T, ...]` for a flag
that repeats; a `Mapping | None`, typed as a JSON object; or another such dataclass, whose flags join the command's. A
field with no default is required.

Each parse has its own `FlagValues`, so nothing is registered globally. argv is split here and not by absl, which
rejects hyphens in names and opens any `--flagfile=...`, even one that is another flag's value.
"""

import collections
import dataclasses
import json
import os
import re
import textwrap
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from absl import flags as absl_flags

from treadle_common.errors import UserError
from treadle_common.text_files import read_text

T = TypeVar("T")

_MAX_FLAGFILES = 64  # Stops a flagfile that includes itself.


class HelpRequested(Exception):
    """`--help` or `-h` stood where a flag can."""


class Given(dict[str, Any], Generic[T]):
    """As a field's type: the flags of the dataclass `T` that were given, for when its defaults come from elsewhere."""


def flag(
    help: str,
    *,
    default: Any = dataclasses.MISSING,
    short: str | None = None,
    metavar: str | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
) -> Any:
    """Declares a dataclass field as a flag."""
    metadata = {"help": help, "short": short, "metavar": metavar, "bounds": (minimum, maximum)}
    return dataclasses.field(default=default, metadata=metadata)


def parse(options_type: type[T], argv: Sequence[str], *, stop_at_positional: bool = False) -> tuple[T, list[str]]:
    """Returns the options and the positional arguments.

    With `stop_at_positional`, the first positional argument and all that follows it come back untouched.
    """
    values = absl_flags.FlagValues()
    for field, hint in _leaves(options_type):
        values[field.name] = _define(field, hint)
    pending = collections.deque(argv)
    positional: list[str] = []
    flagfiles = 0
    while pending:
        argument = pending.popleft()
        if argument == "--":
            break
        if argument == "-" or not argument.startswith("-"):
            positional.append(argument)
            if stop_at_positional:
                break
            continue
        spelling, equals, value = argument.partition("=")
        name = spelling.lstrip("-").replace("-", "_")
        if name in ("help", "h"):
            raise HelpRequested
        if name != "flagfile" and name not in values:
            negated = name.removeprefix("no").removeprefix("_")
            if equals or not name.startswith("no") or negated not in values or not values[negated].boolean:
                raise _unknown_flag(spelling, name, values)
            name, equals, value = negated, "=", "false"
        if not equals:
            if name in values and values[name].boolean:
                value = "true"
            elif pending:
                value = pending.popleft()
            else:
                raise UserError(f"{spelling} needs a value")
        if name == "flagfile":
            flagfiles += 1
            if flagfiles > _MAX_FLAGFILES:
                raise UserError(f"more than {_MAX_FLAGFILES} flagfiles; does {value} include itself?")
            pending.extendleft(reversed(list(_flagfile_arguments(Path(os.path.expanduser(value))))))
        else:
            _assign(values[name], spelling, value)
    return _build(options_type, values), positional + list(pending)


def describe(options_type: type) -> str:
    """The flags of one command, for `--help`."""
    rows = []
    for field, hint in _leaves(options_type):
        kind, repeats = _element(hint)
        left = _spell(field.name)
        if short := field.metadata["short"]:
            left = f"-{short}, {left}"
        if kind is not bool:
            names = {int: "N", float: "X", str: "TEXT", Path: "PATH", Mapping: "JSON"}
            left += " " + (field.metadata["metavar"] or names.get(kind) or "|".join(typing.get_args(kind)))
        text = field.metadata["help"] + (" May be repeated." if repeats else "")
        if field.default is dataclasses.MISSING:
            text += " Required."
        elif field.default is not False and field.default not in (None, (), ""):
            text += f" Default: {field.default}."
        rows.append((left, text))
    rows += [("--flagfile PATH", "Read more flags from a file, one a line."), ("-h, --help", "Show this help.")]
    indent = " " * 6
    return "\n".join(
        f"  {left}\n" + textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent) for left, text in rows
    )


def _spell(name: str) -> str:
    return "--" + name.replace("_", "-")


def _fields(options_type: Any) -> Iterator[tuple[dataclasses.Field[Any], Any]]:
    hints = typing.get_type_hints(options_type)
    return ((field, hints[field.name]) for field in dataclasses.fields(options_type))


def _leaves(options_type: Any) -> Iterator[tuple[dataclasses.Field[Any], Any]]:
    for field, hint in _fields(options_type):
        group = typing.get_args(hint)[0] if typing.get_origin(hint) is Given else hint
        yield from _leaves(group) if dataclasses.is_dataclass(group) else [(field, hint)]


def _element(hint: Any) -> tuple[Any, bool]:
    """The type of one value, and whether the flag repeats."""
    origin = typing.get_origin(hint)
    if origin in (tuple, Sequence, typing.Union, types.UnionType):
        first = typing.get_args(hint)[0]
        return Mapping if typing.get_origin(first) is Mapping else first, origin in (tuple, Sequence)
    return hint, False


def _define(field: dataclasses.Field[Any], hint: Any) -> absl_flags.Flag[Any]:
    kind, repeats = _element(hint)
    help, short = field.metadata["help"], field.metadata["short"]
    if kind is bool:
        return absl_flags.BooleanFlag(field.name, None, help, short)
    parser: absl_flags.ArgumentParser[Any]
    if kind is int:
        parser = absl_flags.IntegerParser(*field.metadata["bounds"])
    elif kind is float:
        parser = absl_flags.FloatParser(*field.metadata["bounds"])
    elif typing.get_origin(kind) is Literal:
        parser = absl_flags.EnumParser(typing.get_args(kind), case_sensitive=False)
    else:
        parser = absl_flags.ArgumentParser()
    define = absl_flags.MultiFlag if repeats else absl_flags.Flag
    return define(parser, absl_flags.ArgumentSerializer(), field.name, None, help, short)


def _assign(target: absl_flags.Flag[Any], spelling: str, value: str) -> None:
    try:
        target.parse(value)
    except absl_flags.IllegalFlagValueError as error:
        if isinstance(target.parser, absl_flags.EnumParser):
            expected = "one of " + ", ".join(target.parser.enum_values)
        else:
            expected = "true or false" if target.boolean else target.parser.syntactic_help
        raise UserError(f"{spelling} must be {expected}, not {value!r}") from error


def _unknown_flag(spelling: str, name: str, values: absl_flags.FlagValues) -> UserError:
    import difflib  # Only a mistake pays for it.

    close = difflib.get_close_matches(name.lower(), [known for known in values if len(known) > 1], n=1)
    return UserError(f"unknown flag {spelling}; " + (f"did you mean {_spell(close[0])}?" if close else "see --help"))


def _flagfile_arguments(path: Path) -> Iterator[str]:
    """One argument a line, as in absl; `--name value` counts as `--name=value`, and quotes round a value go."""
    for line in map(str.strip, read_text(path).split("\n")):
        if match := re.fullmatch(r"""(--?[\w-]+)(?:\s*=\s*|\s+)(["']?)(.*)\2""", line):
            yield f"{match[1]}={match[3]}"
        elif line and not line.startswith(("#", "//")):
            yield line


def _build(options_type: type[T], values: absl_flags.FlagValues) -> T:
    given = _given(options_type, values)
    for field in dataclasses.fields(options_type):  # type: ignore[arg-type]
        if field.name not in given and field.default is dataclasses.MISSING:
            raise UserError(f"{_spell(field.name)} is required; see --help")
    return options_type(**given)


def _given(options_type: type[T], values: absl_flags.FlagValues) -> Given[T]:
    given = Given[T]()
    for field, hint in _fields(options_type):
        if typing.get_origin(hint) is Given:
            given[field.name] = _given(typing.get_args(hint)[0], values)
        elif isinstance(hint, type) and dataclasses.is_dataclass(hint):
            given[field.name] = _build(hint, values)
        elif values[field.name].present:
            kind, repeats = _element(hint)
            value: Any = values[field.name].value
            items = value if repeats else [value]
            if kind is Path:
                items = [Path(os.path.expanduser(item)) for item in items]
            elif kind is Mapping:
                items = [_json_object(field.name, item) for item in items]
            given[field.name] = tuple(items) if repeats else items[0]
    return given


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{_spell(name)} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{_spell(name)} must be a JSON object")
    return value
