"""Parts a reply's text as it arrives. Streamed or not, every reply goes through this, so the two are the same."""

from treadle.text.replies.calls import CallParser, Emit
from treadle.text.replies.syntax import BLANK, Edge, Part, ReplyForm
from treadle.text.stream import overlap


class ReplyReader:
    """White space beside a marker belongs to the marker."""

    def __init__(self, form: ReplyForm, emit: Emit) -> None:
        self.part = form.first
        self._form, self._emit, self._text = form, emit, ""
        self._edges = {part: form.edges(part) for part in Part}
        self._follows_marker = form.first is Part.REASONING and not form.is_continued
        self._gap = ""
        self._calls: CallParser | None = None

    def push(self, text: str, is_last: bool) -> None:
        self._text += text
        while not self._calls and (found := self._first_marker()):
            self._cross(*found)
        if self._calls:
            text, self._text = self._text, ""
            return self._calls.push(text)
        if self.part is Part.START:
            if not is_last and any(e.marker.startswith(self._text.lstrip(BLANK)) for e in self._edges[Part.START]):
                return None
            if not is_last and self._text != self._gap and self._gap.startswith(self._text):
                return None
            self.part, self._text = Part.TEXT, self._text.removeprefix(self._gap)
        certain = len(self._text)
        if (edges := self._edges[self.part]) and not is_last:
            certain = len(self._text[: min(overlap(self._text, edge.marker) for edge in edges)].rstrip(BLANK))
        return self._release(certain)

    def _first_marker(self) -> tuple[int, Edge] | None:
        text, edges = self._text, self._edges[self.part]
        blanks = len(text) - len(text.lstrip(BLANK))
        starts = ((text.find(edge.marker), edge) for edge in edges)
        found = [(start, edge) for start, edge in starts if start == blanks or (start >= 0 and not edge.at_start)]
        return min(found, key=lambda each: each[0] + len(each[1].marker), default=None)

    def _cross(self, start: int, edge: Edge) -> None:
        rest = self._text[start:]
        self._release(len(self._text[:start].rstrip(BLANK)))
        if isinstance(edge.leads_to, Part):
            self._gap = self._form.framing.after_reasoning if self.part is Part.REASONING else ""
            self.part, self._text, self._follows_marker = edge.leads_to, rest[len(edge.marker) :], True
        else:
            self._text, self._calls = rest, CallParser(edge.leads_to, self._form.tools, self._emit)

    def _release(self, count: int) -> None:
        text, self._text, is_thought = self._text[:count], self._text[count:], self.part is Part.REASONING
        if self._follows_marker and (is_thought or not self._form.is_held):
            text = text.lstrip(BLANK)
        if text:
            self._follows_marker = False
            self._emit("reasoning" if is_thought else "text", text)
