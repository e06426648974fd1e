"""What the grammar and the parser must agree on about a tool's parameters, where only the schema tells a type."""

import json
import re
from typing import Any, NamedTuple

from treadle.text.schemas import Schema, alternatives
from treadle_common.errors import UserError

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_INTEGER = "-?(0|[1-9][0-9]{0,17})"
_SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _INTEGER,
    "number": _INTEGER + r"(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?",
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
OBJECT_LIMITS = {"patternProperties", "minProperties", "maxProperties"}


class Untyped(NamedTuple):
    """A value written with no quotes is a string, unless it looks like something else that the schema allows."""

    strings: list[Schema]
    scalars: str
    """A regex. Numbers with bounds are left out, since a string could look like one that is beyond them."""
    containers: dict[str, list[Schema]]
    """By their first character."""


def untyped(schema: Any, root: Schema) -> Untyped:
    options, scalars = alternatives(schema, root), []
    for each in options:
        if each.get("type") in _SCALARS and not each.keys() & _BOUNDS:
            scalars.append(re.escape(json.dumps(each["const"])) if "const" in each else _SCALARS[each["type"]])
    strings, arrays, objects = ([o for o in options if o.get("type") == kind] for kind in ("string", "array", "object"))
    containers = {start: found for start, found in (("[", arrays), ("{", objects)) if found}
    return Untyped(strings, "|".join(scalars), containers)


def parameters_of(root: Schema) -> list[Schema]:
    """The objects whose members are written as parameters. They differ only in which are required."""
    objects = [each for each in alternatives(root, root) if each.get("type") == "object"]
    members = [(each.get("properties"), each.get("additionalProperties")) for each in objects]
    is_limited = any(each.keys() & {*OBJECT_LIMITS, "const"} for each in objects)
    if not objects or is_limited or any(each != members[0] for each in members):
        raise UserError("this model writes arguments one by one, so the schema must be one object with properties")
    return objects


def member(schema: Schema, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties", True))
