"""Lark rules, in llguidance's dialect, for the values that a schema allows, in a model's own notation."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import llguidance

from treadle.text.replies.syntax import GAP, Notation, RawString, pattern
from treadle.text.replies.values import OBJECT_LIMITS, PYTHON_WORDS, member
from treadle.text.schemas import Schema, alternatives
from treadle_common.errors import UserError

ANY = "/(?s:.*)/"
SPACE = f"/{GAP.replace('{0,', '{1,')}/?"
_MOST_KEYS = 64  # A rule's parameter has a bit for each.
_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
_STRING_LIMITS = {"pattern", "minLength", "maxLength", "format"}
_DATE = "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){4}[0-9a-f]{8}",
}
_PYTHON_ESCAPE = r"""\\(['"\\bfnrt]|u[0-9a-cA-Ce-fE-F][0-9a-fA-F]{3})"""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def regex(source: str) -> str:
    return f"/{llguidance.regex_to_lark(source, 'dw')}/"


def fixed(text: str, name: str = "", after: str = "") -> str:
    """A call's fixed text, as one lexeme with the word that it comes `after`, so that no word hides a longer one."""
    if not (after or text.strip()):
        return SPACE if text else ""
    return regex(re.escape(after) + pattern(text, name))


class Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[object, str] = {}

    def named(self, key: object, body: Callable[[], str], suffix: str = "") -> str:
        """The name is taken before the body is made, so a body may refer to its own rule."""
        if key not in self._names:
            name = self._names[key] = f"r{len(self._names)}"
            self.lines.append(f"{name}{suffix}: {body()}")
        return self._names[key]

    def add(self, body: str) -> str:
        return self.named(body, lambda: body)

    def lazy(self, terminal: str) -> str:
        """It ends as soon as it can, and with it every other lexeme that is under way."""
        return self.named(("lazy", terminal), lambda: terminal, "[lazy]")


class ValueRules:
    """What has no form of its own here is left to llguidance, and is then written as JSON."""

    def __init__(self, rules: Rules, notation: Notation, root: Schema) -> None:
        self._rules, self._notation, self._root = rules, notation, root

    def value(self, schema: Any) -> str:
        key = (id(self._root), self._notation, json.dumps(schema))
        return self._rules.named(key, lambda: self.one_of(alternatives(schema, self._root)))

    def one_of(self, options: Iterable[Schema]) -> str:
        if not (bodies := [self._typed(option) for option in options]):
            raise UserError("the schema cannot be enforced: it has a part that no value satisfies")
        return f"({' | '.join(dict.fromkeys(bodies))})"

    def members(self, schema: Schema, first: str, between: str, pair: Callable[[str | None, Any], str]) -> str:
        """Properties in any order, each at most once. `pair` gives a member's rule; a key of None is any key."""
        rules, required = self._rules, list(dict.fromkeys(schema.get("required", ())))
        optional = (key for key, each in schema.get("properties", {}).items() if each is not False)
        if not (keys := list(dict.fromkeys([*required, *optional]))):
            if (values := schema.get("additionalProperties", True)) is False or schema.get("properties"):
                return ""
            return f"({first} {(each := rules.add(pair(None, values)))} ({between} {each})*)?"
        if len(keys) > _MOST_KEYS:
            raise UserError(f"the schema has {len(keys)} parameters, and this model's limit is {_MOST_KEYS}")
        pairs = [rules.add(pair(key, member(schema, key))) for key in keys]

        def item() -> str:
            end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
            more = f"{between} {rules.named(key, item)}::_ %if not(is_ones([0:{len(keys)}]))"
            rest = rules.named((key, "rest"), lambda: f"{end} | {more}", "::_")
            return " | ".join(f"{each} {rest}::set_bit({i}) %if bit_clear({i})" for i, each in enumerate(pairs))

        key = (*pairs, len(required), between)
        return rules.add(f"{first} {rules.named(key, item, '::_')}::0x0") + "?" * (not required)

    def raw(self, raw: RawString, strings: list[Schema], scalars: str = "", not_before: str = "") -> str:
        """Strings with no escapes, up to and with their closing tag. None starts with a character of `not_before`."""
        close = literal(raw.close)
        if any(not each.keys() & {*_STRING_LIMITS, "const"} for each in strings):
            body = ANY
        else:
            texts = " | ".join([*map(_raw_text, strings), *[regex(scalars)] * bool(scalars)])
            body = f"{literal(raw.lead)} (({texts}) & ~({ANY} {close} {ANY})) {literal(raw.trail)}"
        if not_before:
            body = f"({body}) & ~(/[ \\t\\r\\n]*[{re.escape(not_before)}]/ {ANY})"
        return self._rules.lazy(f"({body}) {close}")

    def _typed(self, schema: Schema) -> str:
        kind, notation = schema.get("type"), self._notation
        if kind in ("null", "boolean"):
            values = [None] if kind == "null" else [schema["const"]] if "const" in schema else [True, False]
            words = [json.dumps(value) for value in values]
            words += [word for word, plain in PYTHON_WORDS.items() if plain in words and notation.is_python]
            return " | ".join(map(literal, words))
        if kind == "string":
            return self._string(schema)
        if kind == "array" and not schema.keys() & {"const", "prefixItems"} and notation != Notation():
            return self._array(schema)
        properties, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        is_listed = others is False or not (properties or schema.get("required"))
        if (
            kind == "object"
            and is_listed
            and not schema.keys() & {*OBJECT_LIMITS, "const"}
            and len(properties) <= _MOST_KEYS
        ):
            return f"{fixed('{ ')} {self.members(schema, '', fixed(', '), self._pair)} {fixed('}')}"
        return self._json(schema)

    def _string(self, schema: Schema) -> str:
        if fence := self._notation.fence:
            return f"{literal(fence)} {self.raw(RawString('', '', '', fence), [schema])}"
        if self._notation.is_python and "const" in schema and schema["const"].isprintable():
            return f"{literal(repr(schema['const']))} | {self._json(schema)}"
        if self._notation.is_python and not schema.keys() & {*_STRING_LIMITS, "const"}:
            return " | ".join(regex(rf"{quote}([^{quote}\\]|{_PYTHON_ESCAPE})*{quote}") for quote in "'\"")
        return self._json(schema)

    def _array(self, schema: Schema) -> str:
        least, most, items = int(schema.get("minItems", 0)), schema.get("maxItems"), schema.get("items", True)
        if most == 0 or not isinstance(items, dict | bool) or items is False:
            return self._json(schema)
        item, more = self.value(items), f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        rest = "" if most == 1 else f"({fixed(', ')} {item}){more}"
        return f"{fixed('[ ')} ({item} {rest}){'?' * (not least)} {fixed(']')}"

    def _pair(self, key: str | None, schema: Any) -> str:
        notation, colon = self._notation, regex(f":{GAP}")
        if key is None:
            name = r"/[A-Za-z0-9_][A-Za-z0-9_.-]*/" if notation.bare_keys else self.value({"type": "string"})
        elif notation.bare_keys and re.fullmatch(r"[\w$@][\w .-]*(?<! )", key):
            return f"{fixed(': ', after=key)} {self.value(schema)}"
        else:
            name = f"({self._string({'type': 'string', 'const': key})})"
        return f"{name} {colon} {self.value(schema)}"

    def _json(self, schema: Schema) -> str:
        if "const" in schema:
            return " | ".join({literal(json.dumps(schema["const"], ensure_ascii=each)): 0 for each in (False, True)})
        if '"$ref"' in json.dumps(schema):
            schema = {"allOf": [schema], "$defs": {"root": self._root}}
        text = json.dumps(schema | {"x-guidance": _LAYOUT}).replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self._rules.add(f"%json {text}")


def _raw_text(schema: Schema) -> str:
    if "const" in schema:
        return literal(schema["const"]) or '""'
    parts = [f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/"]
    parts += [regex(_FORMATS[schema["format"]])] if schema.get("format") in _FORMATS else []
    if source := schema.get("pattern"):
        is_open = [not source.startswith("^"), not re.search(r"(?<!\\)\$$", source)]
        inner = source[not is_open[0] : len(source) - (not is_open[1])]
        ends = [ANY * (each and "|" not in inner) for each in is_open]  # An anchor binds only its own alternative.
        parts.append(f"({ends[0]} {regex(inner or '()')} {ends[1]})")
    return f"({' & '.join(parts)})"
