"""From a file and `--set` strings to a checked `Recipe`."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from treadle.config.plan import Plan
from treadle.config.recipe import keys, rules, yaml_file
from treadle.config.recipe.recipe import Recipe
from treadle_common.errors import UserError, located

_UNSTATED = ("", "~", "null", "Null", "NULL", "None")
_MERGE = "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class _Entry:
    name: str
    value: object
    """None where the key is given no value."""
    path: str
    line: int = 0


def load_recipe(path: str | os.PathLike[str] | None, overrides: Sequence[str] = ()) -> Recipe:
    """`overrides` are `section.key=value` strings. They win over the file, and a later one over an earlier."""
    in_file, is_flat = ({}, False) if path is None else _read(path)
    changed = {entry.name: entry.value for entry in map(_override, overrides)}
    stated: dict[str, Any] = {name: entry.value for name, entry in in_file.items()}
    for derived, source in rules.DERIVED_FROM.items():
        if changed.keys() & {"world_size", "enable_afd", "pp_size", source}:
            stated.pop(derived, None)  # It only restated what the file's own sizes came to.
    stated = {name: value for name, value in (stated | changed).items() if value is not None}
    if stated.get("max_prefill_tokens") == 0:
        del stated["max_prefill_tokens"]

    def take(names: Sequence[str]) -> dict[str, Any]:
        return {name: stated.pop(name) for name in names if name in stated}

    stated_derived = take(list(rules.DERIVED_FROM))
    plan = Plan(**take(_known_fields(Plan)))
    recipe = Recipe(plan=plan, **take(_known_fields(Recipe)), switches=stated)
    rules.check(recipe, stated_derived, is_flat)
    return recipe


def _known_fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name in keys.BY_NAME]


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, _Entry], bool]:
    """Also says whether the layout is the flat one."""
    file, root = os.fspath(path), yaml_file.read(path, _compose)
    if not isinstance(root, yaml.MappingNode):
        problem = "is empty" if root is None else "is not a recipe"
        raise UserError(f"{file} {problem}; it should hold `key: value` lines, under sections such as parallel_config")
    entries: dict[str, _Entry] = {}
    is_flat = any(_name(key_node) == "world_size" for key_node, _ in root.value)
    for entry in _walk(file, root, "", is_flat):
        first = entries.setdefault(entry.name, entry)
        if first.value != entry.value:
            raise UserError(
                f"{file}:{entry.line}: {entry.path} is {entry.value}, but {first.path} on line {first.line} "
                f"is {first.value}; keep one"
            )
    return entries, is_flat


def _compose(text: str) -> yaml.Node | None:
    """With merge keys replaced by what they stand for, and without the sections that exist only to be merged."""
    root: yaml.Node | None = yaml.compose(text)
    seen: set[yaml.Node] = set()
    merged: set[yaml.Node] = set()

    def expand(section: yaml.Node | None) -> None:
        if not isinstance(section, yaml.MappingNode) or section in seen:
            return
        seen.add(section)
        merges = [node for key, node in section.value if key.tag == _MERGE]
        section.value = [pair for pair in section.value if pair[0].tag != _MERGE]
        for _, node in section.value:
            expand(node)
        for merge in merges:
            for source in merge.value if isinstance(merge, yaml.SequenceNode) else [merge]:
                if not isinstance(source, yaml.MappingNode):
                    raise yaml.MarkedYAMLError(None, None, "<< takes a section or a list of them", source.start_mark)
                expand(source)
                merged.add(source)
                stated = {_name(key) for key, _ in section.value}
                section.value += [pair for pair in source.value if _name(pair[0]) not in stated]

    expand(root)
    if isinstance(root, yaml.MappingNode):
        root.value = [(key, node) for key, node in root.value if node not in merged or _name(key) in keys.SECTIONS]
    return root


def _walk(file: str, section: yaml.MappingNode, prefix: str, is_flat: bool) -> Iterator[_Entry]:
    for key_node, node in section.value:
        line = key_node.start_mark.line + 1
        path = prefix + _name(key_node)
        if path in keys.SECTIONS and isinstance(node, yaml.MappingNode):
            yield from _walk(file, node, f"{path}.", is_flat)
            continue
        with located(f"{file}:{line}"):
            entry = _entry(path, node, is_flat)
        if entry.value is not None:
            yield dataclasses.replace(entry, line=line)


def _override(text: str) -> _Entry:
    path, equals, value = text.partition("=")
    if not equals or not path.strip():
        raise UserError(f"--set takes section.key=value, such as parallel_config.world_size=2, not {text!r}")
    value = value.strip()
    if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
        value = value[1:-1]
    with located("--set"):
        if _normal(path) in keys.SECTIONS:
            raise UserError(f"{path} is a section; name a key in it, as in parallel_config.world_size=2")
        return _entry(_normal(path), yaml.ScalarNode("", value), is_flat=False)


def _entry(path: str, node: yaml.Node, is_flat: bool) -> _Entry:
    text = node.value.strip() if isinstance(node, yaml.ScalarNode) else None
    found = repr(text) if text is not None else "a list" if isinstance(node, yaml.SequenceNode) else "a section"
    if path in keys.SECTIONS:
        if text not in _UNSTATED:
            raise UserError(f"{path} must hold indented `key: value` lines, not {found}")
        return _Entry(path, None, path)
    key = keys.find(path, is_flat)
    if text in _UNSTATED:
        return _Entry(key.name, None, path)
    value = None
    if text is not None:
        value = key.kind.parse(text)
    elif isinstance(node, yaml.SequenceNode):
        if key.kind.takes_lists and all(isinstance(item, yaml.ScalarNode) for item in node.value):
            value = tuple(item.value for item in node.value)
    elif key.kind.takes_sections and all(isinstance(item, yaml.ScalarNode) for _, item in node.value):
        value = {_name(name): item.value for name, item in node.value}
    if value is None:
        raise UserError(f"{path} must be {key.kind.expected}, not {found}")
    return _Entry(key.name, value, path)


def _name(key: yaml.Node) -> str:
    return _normal(key.value) if isinstance(key, yaml.ScalarNode) else "?"


def _normal(key: str) -> str:
    return key.strip().lower().replace("-", "_")
