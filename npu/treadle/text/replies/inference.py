"""Finds a syntax of calls from examples: calls with telling names and values are spelt, and the texts cut at those."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.text.replies.syntax import COUNT, ID, NAME, TAG, CallSyntax, Notation, Parameters, RawString, atoms


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


Spell = Callable[[Sequence[Call]], str]
"""The text of some calls. It raises ValueError if it cannot spell them."""

TOOL, OTHER_TOOL, KEY, OTHER_KEY = "probe_alpha", "probe_beta", "key_alpha", "key_beta"
CALL_IDS = ("ProbeIdAa", "ProbeIdBb")
_TEXT, _NUMBER = "ProbeValue", 7351
_OTHER_VALUES: list[Any] = [[], {}, 0.5, True, None]
PROBE = Call(TOOL, {KEY: _TEXT})


def infer(spell: Spell) -> CallSyntax:
    """Raises ValueError if the texts have none of the forms."""

    def spelt(*calls: Call) -> str:
        text = re.sub("|".join(CALL_IDS), ID, spell(calls))
        return re.sub(r'(?<=[:"])\d(?!\d)', COUNT, text)

    def pair(value: Any) -> str:
        return spelt(Call(TOOL, {KEY: value, OTHER_KEY: value}))

    opening, to_key, to_text, after_text, _, to_end = cut(pair(_TEXT), TOOL, KEY, _TEXT, OTHER_KEY, _TEXT)
    _, to_number, after_number, _ = cut(pair(_NUMBER), KEY, str(_NUMBER), OTHER_KEY)
    to_key, is_python = to_key.replace(TOOL, NAME), "True" in pair(True) + pair([True])
    quote = to_text.removeprefix(to_number)
    is_quoted = bool(quote) and after_text == quote + after_number
    notation = Notation(is_python, fence="" if not is_quoted or quote in "'\"" else quote)
    if is_quoted and (brace := re.search(r'\{\s*("?)$', to_key)):
        after_name, parameters = to_key[: brace.start()], None
        notation, last = replace(notation, bare_keys=not brace[1]), to_end[: to_end.index("}") + 1]
    else:
        raw = None if is_quoted else _raw_string(to_text, shared_start(after_text, to_end))
        if raw and f"{raw.after_key}{raw.lead}<&\n{raw.trail}{raw.close}" not in pair("<&\n"):
            raise ValueError("strings are escaped in a way of their own")
        last = raw.trail + raw.close if raw else quote
        between = after_text.removeprefix(last)
        after_name = _without_end(cut(spelt(Call(TOOL, {})), TOOL)[1].replace(TOOL, NAME), to_end.removeprefix(last))
        if not (to_key.startswith(after_name) and after_number.endswith(between)):
            raise ValueError("the parameters are not written alike")
        after_keys = [to_number]
        if raw and to_text != to_number:  # The tag tells the type.
            others = [cut(pair(value), KEY, after_number)[1] for value in _OTHER_VALUES]
            after_keys += [re.sub(r"(\[\]|\{\}|0\.5|[tT]rue|null|None)$", "", text) for text in others]
        after_key = tuple(dict.fromkeys(each.rstrip() if raw else each for each in after_keys))
        parameters = Parameters(to_key[len(after_name) :], after_key, after_number.removesuffix(between), between, raw)
    try:
        _, to_next, _, to_end = cut(spelt(PROBE, PROBE._replace(name=OTHER_TOOL)), _TEXT, OTHER_TOOL, _TEXT)
        separator = to_next.removeprefix(last)
    except ValueError:
        separator = None
    return CallSyntax(opening.lstrip(), after_name, separator, to_end[len(last) :].rstrip(), notation, parameters)


def cut(text: str, *marks: str) -> list[str]:
    """The texts before, between and after the marks."""
    parts = []
    for mark in marks:
        part, text = text.split(mark, 1)
        parts.append(part)
    return [*parts, text]


def shared_start(*texts: str) -> str:
    """It never ends inside a tag or a word."""
    return "".join(shared(*map(atoms, texts)))


def shared(*sequences: Iterable[str]) -> list[str]:
    return [each[0] for each in itertools.takewhile(lambda each: len(set(each)) == 1, zip(*sequences, strict=False))]


def _raw_string(before: str, after: str) -> RawString:
    if not TAG.match(close := after.strip()):
        raise ValueError("no tag ends a string")
    return RawString(before.rstrip(), before[len(before.rstrip()) :], after[: after.index(close)], close)


def _without_end(text: str, end: str) -> str:
    if not text.rstrip().endswith(end.strip()):
        raise ValueError("a call with no arguments ends differently")
    return text.rstrip().removesuffix(end.strip()).rstrip()
