"""Text from tokens as they arrive, never splitting a character or leaking part of a stop string."""

import codecs
import functools
import itertools
from collections.abc import Sequence

from treadle.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MOST_PENDING = 32  # Tokens that the window may gain before it is cut, whole character or not.
_UNFINISHED = 3  # The most bytes, and so tokens or replacement characters, in part of a character.


class TextStream:
    """The one path from tokens to text, so that a stream joins to exactly the unstreamed answer."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], keep_special: bool = False) -> None:
        self._decode = functools.partial(tokenizer.decode, keep_special=keep_special)
        self._token_bytes = tokenizer.token_bytes
        # A token's text depends on what precedes it (SentencePiece drops a first space), so each is decoded in a window
        # that opens with whole characters already dealt with.
        self._window = self._opening(prompt)
        self._new_from = len(self._window)
        text, reader = self._decode(self._window), codecs.getincrementaldecoder("utf-8")("replace")
        reader.decode(b"".join(map(self._token_bytes, self._window)))
        # Characters of the window's text. One that the prompt leaves unfinished belongs to the answer.
        self._dealt_with = len(text.rstrip(_INCOMPLETE) if reader.getstate()[0] else text)
        self._length = self._last_offset = 0

    def place(self, token_id: int) -> int:
        """Takes a token in place of `push`, and returns the character of the text at which it starts."""
        if self._continues(token_id):
            self._last_offset = max(self._last_offset, self._length)
        else:  # Replacement characters that were held back come before it.
            self._last_offset = self._length + max(0, len(self._decode(self._window)) - self._dealt_with)
        self._length += len(self.push([token_id], is_last=False))
        return self._last_offset

    def _opening(self, prompt: Sequence[int]) -> list[int]:
        """The prompt's last tokens, from where a character starts, and enough of them to have some text."""
        window: list[int] = []
        is_skipped = functools.cache(lambda token_id: self._are_skipped([token_id]))  # A prompt may have nothing else.
        for token_id in itertools.filterfalse(is_skipped, reversed(prompt)):
            window.insert(0, token_id)
            if len(window) > _MOST_PENDING or (self._decode(window) and not self._continues(token_id)):
                break
        return window

    def _continues(self, token_id: int) -> bool:
        """Whether a token starts in the middle of a character."""
        return b"\x80" <= self._token_bytes(token_id)[:1] < b"\xc0"

    def push(self, token_ids: Sequence[int], is_last: bool) -> str:
        """Returns the characters that are now whole. With `is_last`, nothing is held back."""
        self._window += token_ids
        text = self._decode(self._window)
        new = (text if is_last else text.rstrip(_INCOMPLETE))[self._dealt_with :]
        self._dealt_with += len(new)
        if new and not text.endswith(_INCOMPLETE):
            if kept := self._decode(self._window[self._new_from :]):  # Spaces alone may have no text.
                del self._window[: self._new_from]
                self._new_from, self._dealt_with = len(self._window), len(kept)
        elif token_ids and self._are_skipped(token_ids):
            del self._window[-len(token_ids) :]  # A run of them would slow decoding.
        elif len(self._window) - self._new_from > _MOST_PENDING:
            new += self._cut_window(text[self._dealt_with :])
        return new

    def _are_skipped(self, token_ids: Sequence[int]) -> bool:
        """Special tokens and ids that pad the vocabulary are; a space that has no text at the start is not."""
        if self._decode(token_ids):
            return False
        return bool(self._decode(token_ids, keep_special=True)) or not any(map(self._token_bytes, token_ids))

    def _cut_window(self, marks: str) -> str:
        """Of the replacement characters that end the window, returns those that no further byte can mend."""
        del self._window[:-_UNFINISHED]
        text = self._decode(self._window)
        held = min(len(marks), len(text) - len(text.rstrip(_INCOMPLETE)), _UNFINISHED)
        self._new_from, self._dealt_with = 0, len(text) - held
        return marks[held:]


class Stops:
    """Ends a text before the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops, self._held = stops, ""

    def push(self, text: str, is_last: bool) -> str:
        """Returns the text that is now certain."""
        text = self._held + text
        # The stop string that is complete first wins, wherever the tokens' edges fall.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(found)
            self.found = text[start:end]
            return text[:start]
        certain = len(text) if is_last else min((overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]


def overlap(text: str, marker: str) -> int:
    """Where the longest end of `text` that starts `marker` begins."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
