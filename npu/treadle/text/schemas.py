"""JSON schemas as users write them, brought to what a grammar can enforce."""

import json
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.config.json_file import levels
from treadle_common.errors import UserError

Schema = dict[str, Any]

MOST_BYTES = 64 << 10
_MOST_NESTING, _MOST_KEYS, _MOST_ALTERNATIVES = 32, 4096, 2048
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_NOTES = ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SINGLES = ("items", "additionalItems", "additionalProperties")
_UNIONS = ("anyOf", "oneOf", "allOf")
# Any other format only describes its string, as JSON Schema has it.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_PATTERNS = {
    **{
        f"uuid{n}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{n}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
        for n in range(9)
    },
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
}
_DECIMAL_TEXTS = ({"type": "string"}, {"type": "string", "format": "fraction"})
_FINITE = {"minimum": -(10**15), "maximum": 10**15}  # Without bounds a number may be 1e999, which is read as infinity.
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")


def checked(schema: Mapping[str, Any]) -> Schema:
    """A copy in JSON's own types, if it is within the limits."""
    keys = 0
    for depth, level in enumerate(levels(dict(schema)), 1):
        keys += sum(len(part) for part in level if isinstance(part, dict))
        if depth > _MOST_NESTING:
            raise UserError(f"the schema nests more than {_MOST_NESTING} levels deep")
        if keys > _MOST_KEYS:
            raise UserError(f"the schema has {keys} keys or more, and the limit is {_MOST_KEYS}")
    try:
        text = json.dumps(dict(schema), separators=(",", ":"), allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"the schema is not JSON: {error}") from error
    if len(text) > MOST_BYTES:
        raise UserError(f"the schema has {len(text)} bytes, and the limit is {MOST_BYTES}")
    if "x-guidance" in schema:
        raise UserError("x-guidance is not supported, since it could loosen the schema")
    return dict(json.loads(text))


def enforceable(root: Schema, strict: bool) -> Schema:
    """It allows nothing that `root` does not, except repeated items, which `without_repeats` removes afterwards."""
    # Only a schema that says all there is to say about its object may close it.
    partial = set(map(id, _parts([each for level in levels(root) for each in level if _is_composed(each)], root)))

    def rewrite(given: Any) -> Any:
        if isinstance(given, list):
            return [rewrite(each) for each in given]
        if not isinstance(given, dict):
            return given
        schema = _simplified({key: value for key, value in given.items() if key not in _NOTES}, root)
        if strict and "anyOf" in schema:
            schema["anyOf"] = _decimal_as_number(schema["anyOf"])
        for key, value in schema.items():
            if key in _MAPS and isinstance(value, dict):
                schema[key] = {name: rewrite(each) for name, each in value.items()}
            elif key in (*_UNIONS, *_SINGLES, "prefixItems"):
                schema[key] = rewrite(value)
        properties, required = schema.get("properties"), schema.get("required", [])
        closes = strict and id(given) not in partial and "additionalProperties" not in schema
        if closes and isinstance(properties, dict) and isinstance(required, list):
            unlisted: Schema = {key: {} for key in map(str, required) if key not in properties}
            schema |= {"properties": properties | unlisted, "additionalProperties": False}
        return schema

    return dict(rewrite(root))


def _is_composed(schema: Any) -> bool:
    """Whether several schemas describe its value at once."""
    if not isinstance(schema, dict):
        return False
    return len(schema.keys() & {"properties", "$ref", "anyOf", "oneOf"}) + len(_branches(schema, "allOf")) > 1


def _branches(schema: Schema, union: str) -> list[Any]:
    return branches if isinstance(branches := schema.get(union), list) else []


def _simplified(schema: Schema, root: Schema) -> Schema:
    if isinstance(form := schema.get("format"), str) and form not in _FORMATS:
        del schema["format"]
        schema = ({"pattern": _PATTERNS[form]} if form in _PATTERNS else {}) | schema
    if schema.pop("uniqueItems", False) and schema.get("minItems", 0) not in (0, 1):
        raise UserError("uniqueItems cannot go with a minItems above 1; leave one of them out")
    tag = schema["discriminator"].get("propertyName") if isinstance(schema.get("discriminator"), dict) else None
    # pydantic needs the tag, even if it has a default.
    if tag and "oneOf" in schema and schema.keys().isdisjoint(("required", "anyOf")):
        schema |= {"anyOf": schema.pop("oneOf"), "required": [tag]}
    if isinstance(branches := schema.get("anyOf"), list):
        possible = [each for each in branches if not (isinstance(each, dict) and _looks_around(each))]
        schema["anyOf"] = possible or branches
    if "propertyNames" in schema and not ("properties" in schema or "patternProperties" in schema):
        names, values = alternatives(schema["propertyNames"], root), schema.get("additionalProperties", True)
        names = [
            _simplified({k: v for k, v in n.items() if k in ("const", "pattern", "format") or "Length" in k}, root)
            for n in names
            if n.get("type") == "string"
        ]
        if names == [{}]:
            del schema["propertyNames"]
        elif names and all(list(name) in (["const"], ["pattern"]) for name in names):
            del schema["propertyNames"]
            schema["additionalProperties"] = False
            schema["properties"] = {name["const"]: values for name in names if "const" in name}
            if patterns := {name["pattern"]: values for name in names if "pattern" in name}:
                schema["patternProperties"] = patterns
    return schema


def _decimal_as_number(branches: Any) -> Any:
    """pydantic gives a Decimal or a Fraction as a number or any string, and then refuses most strings."""
    match branches:
        case [{"type": "number"} as number, text, *rest] if text in _DECIMAL_TEXTS and rest in ([], [{"type": "null"}]):
            return [_FINITE | number, *rest]
    return branches


def _looks_around(schema: Schema) -> bool:
    return bool(_LOOK_AROUND.search(str(schema.get("pattern", ""))))


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of one `type` each, which together allow what `schema` does. If it does not part so, one with none."""
    done, todo, opaque = list[Schema](), [schema], [{"allOf": [schema]}]
    for _ in range(_MOST_ALTERNATIVES):
        if not todo:
            return done
        if (each := todo.pop(0)) is False:
            continue
        each = dict(each) if isinstance(each, dict) else {}
        key = next((key for key in ("$ref", *_UNIONS) if key in each), None)
        if key is None:
            done += _by_type(each)
            continue
        parts = [_target(each.pop(key), root)] if key == "$ref" else each.pop(key)
        if not (isinstance(parts, list) and all(isinstance(p, dict) and p | each == each | p for p in parts)):
            break
        if parts[1:] and (key == "allOf" or (key == "oneOf" and not _are_apart(parts))):
            break
        if "properties" in each and any("additionalProperties" in part for part in parts):
            break
        todo += [each | part for part in parts]
    return opaque


def _are_apart(parts: list[Schema]) -> bool:
    kinds = [str(part.get("type")).replace("integer", "number") for part in parts]
    return all("const" in part for part in parts) or (
        len(set(kinds)) == len(kinds) and set(kinds) <= {*_TYPES.values()}
    )


def _by_type(schema: Schema) -> list[Schema]:
    kinds = schema.get("type", [kind for kind in _TYPES.values() if kind != "integer"])
    kinds = kinds if isinstance(kinds, list) else [kinds]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return [schema | {"type": kind} for kind in kinds]
    typed = [{"type": _TYPES[type(value)], "const": value} for value in values]
    return [each for each in typed if each["type"] in kinds or (each["type"] == "integer" and "number" in kinds)]


def _target(reference: Any, root: Schema) -> Any:
    found: Any = root if str(reference).split("/")[0] == "#" else None
    for step in urllib.parse.unquote(str(reference)).split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def has_sets(schema: Mapping[str, Any]) -> bool:
    return any(isinstance(each, dict) and each.get("uniqueItems") is True for level in levels(schema) for each in level)


def without_repeats(text: str, root: Schema) -> str:
    """No grammar can keep an array's items apart, so where `uniqueItems` asks for it a repeated one is dropped."""

    def visit(value: Any, schemas: list[Any]) -> Any:
        parts = list(_parts(schemas, root)) if isinstance(value, dict | list) else []
        if isinstance(value, dict):
            return {key: visit(inner, [s for p in parts for s in _of_key(p, key)]) for key, inner in value.items()}
        if not isinstance(value, list):
            return value
        items = [
            visit(v, [(p.get("prefixItems", [])[i:] or [p.get("items")])[0] for p in parts])
            for i, v in enumerate(value)
        ]
        if not any(part.get("uniqueItems") for part in parts):
            return items
        keys = [(isinstance(item, bool), item) for item in items]
        return [item for index, item in enumerate(items) if keys.index(keys[index]) == index]

    try:
        kept = visit(value := json.loads(text), [root])
    except (ValueError, RecursionError):  # It was cut short.
        return text
    return text if kept == value else json.dumps(kept, ensure_ascii=False)


def _of_key(schema: Schema, key: str) -> list[Any]:
    if key in schema.get("properties", {}):
        return [schema["properties"][key]]
    return [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]


def _parts(schemas: list[Any], root: Schema) -> Iterator[Schema]:
    """Every schema that may apply to a value."""
    todo, seen = list(schemas), set()
    while todo:
        if isinstance(each := todo.pop(), dict) and id(each) not in seen:
            seen.add(id(each))
            yield each
            todo += [_target(each.get("$ref"), root), *(part for key in _UNIONS for part in _branches(each, key))]
