"""Turns calls in a model's own syntax into names and JSON, as their text arrives.

A grammar holds the text to the syntax, so nothing here looks for mistakes. Each generator pauses where it needs more.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from typing import Literal, TypeVar

from treadle.text.replies.syntax import BLANK, CallSyntax, Parameters, RawString, pattern
from treadle.text.replies.values import PYTHON_WORDS, Untyped, member, parameters_of, untyped
from treadle.text.schemas import Schema
from treadle.text.stream import overlap

Kind = Literal["reasoning", "text", "name", "arguments", "called"]
Emit = Callable[[Kind, str], object]
T = TypeVar("T")
Reading = Generator[None, None, T]

_LONGEST_SCALAR = 64


class CallParser:
    """Emits each call's `name`, then its `arguments` in parts, and `called` once they are whole."""

    def __init__(self, syntax: CallSyntax, tools: Mapping[str, Schema], emit: Emit) -> None:
        self._syntax, self._tools, self._emit, self._text = syntax, tools, emit, ""
        self._reading = self._calls()

    def push(self, text: str) -> None:
        self._text += text
        next(self._reading, None)

    def _calls(self) -> Reading[None]:
        syntax, names = self._syntax, list(self._tools)
        # The character after a name shows that it is not the start of a longer one.
        ends = [pattern(syntax.after_name, n) if syntax.after_name.strip() else r"(?=[^\w.:/-])" for n in names]
        heads = "|".join(f"({re.escape(name)}){end}" for name, end in zip(names, ends, strict=True))
        yield from self._match(pattern(syntax.opening))
        while True:
            _, found = yield from self._match(heads)
            name = found[found.lastindex or 0]
            self._emit("name", name)
            yield from self._parameters(syntax.parameters, self._tools[name]) if syntax.parameters else self._value()
            self._emit("called", name)
            if syntax.separator is None:
                return
            yield from self._match(pattern(syntax.separator))

    def _parameters(self, form: Parameters, root: Schema) -> Reading[None]:
        syntax, objects = self._syntax, parameters_of(root)
        ends = [f"(?={pattern(text)})" for text in (syntax.closing, syntax.separator) if text]
        listed = {key for each in objects for key in (*each.get("properties", ()), *each.get("required", ()))}
        keys = "|".join([*map(re.escape, sorted(listed, key=len, reverse=True)), r"[\w.-]+"])
        # A raw string's own white space must be left to it.
        after_keys = [
            pattern(text) for text in dict.fromkeys([*([form.raw.after_key] if form.raw else []), *form.after_key])
        ]
        self._write("{")
        before, comma = form.first, ""
        while True:
            heads = [rf"{pattern(before)}\s*({keys}){after_key}" for after_key in after_keys]
            index, found = yield from self._match(*heads, *ends)
            if index >= len(heads):
                return self._write("}")
            self._write(f"{comma}{_quoted(found[1])}: ")
            kinds = untyped(member(objects[0], found[1]), root)
            if form.raw and form.raw.after_key not in form.after_key:  # The tag has told the type.
                kinds = Untyped(kinds.strings * (index == 0), "", {})
            if not (form.raw and kinds.strings and (yield from self._raw(form.raw, kinds))):
                yield from self._value()
                yield from self._match(pattern(form.after_value))
            before, comma = form.between, ", "

    def _raw(self, raw: RawString, kinds: Untyped) -> Reading[bool]:
        """Reads up to the closing tag, unless an array or an object stands there."""
        while kinds.containers and not self._text.strip(BLANK):
            yield
        if self._text.lstrip(BLANK)[:1] in kinds.containers:
            return False
        while raw.close not in self._text and len(self._text) < (_LONGEST_SCALAR if kinds.scalars else len(raw.lead)):
            yield
        self._text = self._text.removeprefix(raw.lead)
        word, is_closed, rest = self._text.partition(raw.close)
        if kinds.scalars and is_closed and re.fullmatch(kinds.scalars, word := word.removesuffix(raw.trail)):
            self._text = rest
            self._write(PYTHON_WORDS.get(word, word))
        else:
            yield from self._verbatim(raw.close, raw.trail)
        return True

    def _verbatim(self, close: str, trail: str = "") -> Reading[None]:
        self._write('"')
        while close not in self._text:
            certain = min(overlap(self._text, close), overlap(self._text, trail + close))
            self._write(_quoted(self._advance(certain))[1:-1])
            yield
        text, _, self._text = self._text.partition(close)
        self._write(_quoted(text.removesuffix(trail))[1:])

    def _value(self) -> Reading[None]:
        fence, containers, last = self._syntax.notation.fence, "", ""
        while True:
            is_key = containers.endswith("{") and last in ("{", ",")
            word = r"[^\s\"'{}<][^:]*(?=:)" if is_key else r"[\w.+-]+(?=[^\w.+-])"
            index, found = yield from self._match(
                r"([][{},:])", "([\"'])", f"({word})", *[re.escape(fence)] * bool(fence)
            )
            last = found[1] if index < 3 else ""
            if index == 0:
                containers = containers + last if last in "[{" else containers[:-1] if last in "]}" else containers
                self._write(last + " " * (last in ",:"))
            elif index == 1:
                yield from self._escaped(last)
            elif index == 2:
                self._write(_quoted(last.rstrip(BLANK)) if is_key else PYTHON_WORDS.get(last, last))
            else:
                yield from self._verbatim(fence)
            if not containers:
                return

    def _escaped(self, quote: str) -> Reading[None]:
        """A string of JSON's or Python's, from after its first quote."""
        self._write('"')
        part = re.compile(rf"[^\\{quote}]+|\\u[0-9a-fA-F]{{4}}|\\[^u]|{quote}")
        while True:
            while not (found := part.match(self._text)):
                yield
            if (text := self._advance(found.end())) == quote:
                return self._write('"')
            self._write("'" if text == "\\'" else text if text[0] == "\\" else _quoted(text)[1:-1])

    def _match(self, *patterns: str) -> Reading[tuple[int, re.Match[str]]]:
        """Waits for one of them, after any white space, and moves past it."""
        while True:
            for index, each in enumerate(patterns):
                if found := re.match(rf"[{BLANK}]*(?:{each})", self._text):
                    self._advance(found.end())
                    return index, found
            yield

    def _advance(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _write(self, text: str) -> None:
        if text:
            self._emit("arguments", text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
