"""How a model writes its reply, as data. The reader and the grammar both work from this, and so agree."""

import enum
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

BLANK = " \t\r\n"
GAP = r"[ \t\r\n]{0,12}"
"""Between the parts of a call. It has a bound, or a small model might write nothing else."""
ID, COUNT, NAME = "\0", "\1", "\2"
"""In a call's fixed text, these stand for its id, its number and the tool's name."""
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{3,}\]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|\s+|.", re.DOTALL)
_WILDCARDS = {ID: "[A-Za-z0-9_-]{1,40}", COUNT: "[0-9]{1,4}"}


@dataclass(frozen=True)
class Notation:
    """How values are written. Each notation takes JSON too."""

    is_python: bool = False
    """With `True`, `None` and single quotes."""
    fence: str = ""
    """Stands on both sides of a string, which then has no escapes."""
    bare_keys: bool = False


@dataclass(frozen=True)
class RawString:
    """A parameter's string with no quotes or escapes: `key after_key lead TEXT trail close`."""

    after_key: str
    lead: str
    trail: str
    close: str


@dataclass(frozen=True)
class Parameters:
    """Arguments one by one, in tags or as Python's keywords: `first key after_key VALUE after_value between key`."""

    first: str
    after_key: tuple[str, ...]
    """It may tell the value's type."""
    after_value: str
    between: str
    raw: RawString | None


@dataclass(frozen=True)
class CallSyntax:
    """`opening name after_name ARGUMENTS`, again after each `separator`, and then `closing`."""

    opening: str
    after_name: str
    separator: str | None
    """None if a reply holds one call."""
    closing: str
    notation: Notation
    parameters: Parameters | None
    """None if the arguments are one object."""


@dataclass(frozen=True)
class Framing:
    """The markers round a reply's reasoning and its text. Any may be empty."""

    reasoning_open: str = ""
    reasoning_close: str = ""
    after_reasoning: str = ""
    """The white space that follows."""
    text_opens: tuple[str, ...] = ()
    text_closes: tuple[str, ...] = ()

    def trigger(self, calls: CallSyntax) -> str:
        """The start of the opening from which a call is certain. Empty if only a tool's name makes it so."""
        opening = re.split(f"[{ID}{COUNT}]", calls.opening)[0].rstrip()
        if first_key := re.match(r'\[?\{"\w+"', opening):
            return first_key[0]
        others = (self.reasoning_open, self.reasoning_close, *self.text_opens, *self.text_closes)
        starts = [*(opening[: tag.end()] for tag in TAG.finditer(opening)), opening]
        return next((start for start in starts if not any(start in other for other in others)), "")


class Part(enum.Enum):
    START = enum.auto()
    """Nothing but markers and white space has come, so far or since the last part ended."""
    REASONING = enum.auto()
    TEXT = enum.auto()


class Edge(NamedTuple):
    """A marker, and what it begins. Of several, the one that is complete first counts."""

    marker: str
    leads_to: Part | CallSyntax
    at_start: bool
    """Whether it counts only before any text."""
    tool: str = ""
    """The one that the marker names, if it does."""


@dataclass(frozen=True)
class ReplyForm:
    """What may follow one prompt."""

    framing: Framing
    first: Part
    may_reason: bool
    """Whether reasoning may come before a forced call or a held text."""
    syntaxes: tuple[CallSyntax, ...]
    """The model's ways to write calls, if the conversation has tools."""
    tools: Mapping[str, dict[str, Any]]
    """The schemas of those that it may call."""
    must_call: bool
    may_call_several: bool
    is_continued: bool
    """Whether the prompt ends in the middle of a message."""
    is_held: bool = False
    """Whether a schema or its like holds the text, in which nothing is then a marker."""

    def call_edges(self) -> list[Edge]:
        """A call that opens with no tag could be part of any text, so it counts only at the start."""
        edges = []
        for syntax in self.syntaxes:
            markers = {"": trigger} if (trigger := self.framing.trigger(syntax)) else {}
            for tool, text in (markers or {n: syntax.opening + n + syntax.after_name[:1] for n in self.tools}).items():
                edges.append(Edge(text, syntax, self.is_held or not (text[0] == "<" or TAG.match(text)), tool))
        return [edge for edge in edges if not (self.is_held and edge.marker.startswith(("{", "[{")))]

    def edges(self, part: Part) -> list[Edge]:
        framing = self.framing
        if part is Part.REASONING:
            return [Edge(framing.reasoning_close, Part.START, False)]
        edges = [
            Edge(framing.reasoning_open * (self.may_reason or not self.is_held), Part.REASONING, True),
            Edge(framing.reasoning_close * (not self.is_held), Part.START, True),
            *(Edge(marker, Part.TEXT, True) for marker in framing.text_opens),
            *(Edge(marker, Part.START, False) for marker in framing.text_closes if not self.is_held),
            *(self.call_edges() if self.tools else ()),
        ]
        unique = {edge.marker: edge for edge in edges if edge.marker and (part is Part.START or not edge.at_start)}
        return list(unique.values())


def atoms(text: str) -> list[str]:
    """Tags, words, runs of white space and other characters."""
    return _ATOM.findall(text)


def pattern(text: str, name: str = "") -> str:
    """A regex, for Python and llguidance alike, of a call's fixed text. Its layout is free."""
    parts = []
    for before, atom in itertools.pairwise(["", *atoms(text)]):
        is_joint = atom[0] in "<{}[]" or before in ("{", ",") or (atom, before) == ('"', ":")
        parts.append(GAP * (is_joint and not before.isspace() and not atom.isspace()))
        parts.append(GAP if atom.isspace() else _WILDCARDS.get(atom) or re.escape(atom.replace(NAME, name)))
    return "".join(parts)
