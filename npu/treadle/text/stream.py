"""Text from tokens as they arrive, never splitting a character or leaking part of a stop string."""

from collections.abc import Sequence

from treadle.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """The one path from tokens to text, so that a stream joins to exactly the unstreamed answer."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._decode = tokenizer.decode
        self._stops = stops
        self._held = ""  # Decoded, but it could be the start of a stop string.
        # A token's text depends on what precedes it (SentencePiece drops a first space), so each is decoded in a window
        # that opens with whole characters already dealt with.
        self._window: list[int] = []
        self._dealt_with = 0  # Characters of the window's text.
        for count in range(1, 5):
            if (text := self._decode(prompt[-count:])) and _INCOMPLETE not in text:
                self._window, self._dealt_with = list(prompt[-count:]), len(text)
                break
        self._new_from = len(self._window)

    def push(self, token_ids: Sequence[int], is_last: bool) -> str:
        """Returns the text that is now certain. With `is_last`, nothing is held back."""
        text = self._held + self._characters(token_ids, is_last)
        # The stop string that is complete first wins, wherever the tokens' edges fall.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        certain = len(text) if is_last else min((_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def _characters(self, token_ids: Sequence[int], is_last: bool) -> str:
        self._window += token_ids
        text = self._decode(self._window)
        new = (text if is_last else text.rstrip(_INCOMPLETE))[self._dealt_with :]
        self._dealt_with += len(new)
        if new and not text.endswith(_INCOMPLETE):
            del self._window[: self._new_from]
            self._new_from, self._dealt_with = len(self._window), len(self._decode(self._window))
        elif token_ids and not self._decode(token_ids) and self._decode(token_ids, keep_special=True):
            del self._window[-len(token_ids) :]  # Decoding skips special tokens, and a run of them would slow it.
        return new


def _overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that starts `stop` begins."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
