"""A checkpoint's tokenizer.json, or a SentencePiece model."""

import abc
import functools
import itertools
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from treadle.config.json_file import Config
from treadle.text.tokenizer_config import SPACE, configure, named_tokens, read_settings
from treadle_common.errors import UserError
from treadle_common.text_files import read_text

# Past this many characters or tokens, the batch calls are worth their threads: they release the GIL to the engine.
_LONG = 10_000


class Tokenizer(abc.ABC):
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"the prompt is not valid Unicode at character {error.start}; pass it as UTF-8") from error
        return self._encode(text, add_special_tokens)

    @abc.abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abc.abstractmethod
    def decode(self, token_ids: Sequence[int], keep_special: bool = False) -> str:
        """Special tokens, and ids that only pad the model's vocabulary, have no text."""

    @abc.abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """What a token spells in the middle of a text, which may be part of a character. A special one, its name."""

    def special_id(self, name: str) -> list[int]:
        """The token that has no text and is spelt `name`, if there is one."""
        return []

    def offsets(self, text: str, token_ids: Sequence[int]) -> list[int] | None:
        """The character at which each token starts, if they are what `text` encodes to."""
        return None

    def definition(self) -> str | None:
        """The tokenizer in the form of tokenizer.json, if it has one."""
        return None

    @abc.abstractmethod
    def longest_token(self) -> int:
        """An upper bound on the characters in one token."""


class NoTokenizer(Tokenizer):
    """For random weights beside nothing but a config.json: token ids go in and come out."""

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        raise UserError("this model's folder has no tokenizer.json, so it takes only token ids")

    def decode(self, token_ids: Sequence[int], keep_special: bool = False) -> str:
        return ""

    def token_bytes(self, token_id: int) -> bytes:
        return b""

    def longest_token(self) -> int:
        return 1


def load_tokenizer(folder: Path, vocab_file: Path | None, vocabulary: int = sys.maxsize) -> Tokenizer:
    """`vocabulary` is the model's, which may end before the last added tokens."""
    if vocab_file:
        return _SentencePiece(vocab_file, read_settings(folder).switch("add_bos_token", False))
    if not (folder / "tokenizer.json").exists():
        raise UserError(f"{folder} has no tokenizer.json; add one, or name a SentencePiece model with --vocab-file")
    return _Json(folder, vocabulary)


def special_tokens(folder: Path) -> dict[str, str]:
    return named_tokens(read_settings(folder))


def eos_ids(folder: Path, tokenizer: Tokenizer) -> frozenset[int]:
    """Every token that ends an answer, whichever file names it. Often only the tokenizer names a chat's."""
    generation, config = (Config.read(folder / f, optional=True) for f in ("generation_config.json", "config.json"))
    ids = {i for each in (generation, config, config.section("text_config")) for i in each.items("eos_token_id", int)}
    if name := special_tokens(folder).get("eos_token"):
        ids.update(tokenizer.special_id(name))
    return frozenset(ids)


def _piece_bytes(piece: str) -> bytes:
    """SentencePiece's spelling of a lone byte and of a space."""
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace(SPACE, " ").encode()


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """A printable byte stands for itself, and the others are numbered from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


class _Json(Tokenizer):
    def __init__(self, folder: Path, vocabulary: int) -> None:
        text, settings = read_text(path := folder / "tokenizer.json"), read_settings(folder)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
            # Settings left in the file by a training run would silently cut or pad prompts.
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            sample = self._tokenizer.encode("a")
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{path} is not a valid tokenizer: {error}") from error
        configure(self._tokenizer, settings, folder)
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token.content: i for i, token in added.items() if token.special and i < vocabulary}
        self._vocabulary = vocabulary
        # The tokens that go round a text are added here, because the post-processor would also trim the offsets.
        self._tokenizer.post_processor = None
        marked = list(zip(sample.ids, sample.sequence_ids, strict=True))
        self._before = [token_id for token_id, _ in itertools.takewhile(lambda each: each[1] is None, marked)]
        self._after = [token_id for token_id, sequence in marked[len(self._before) :] if sequence is None]
        if settings.switch("add_bos_token", False) and not self._before:
            self._before = self.special_id(named_tokens(settings).get("bos_token", ""))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = (self._tokenizer.encode_batch_fast([text])[0] if len(text) > _LONG else self._tokenizer.encode(text)).ids
        return [*self._before, *ids, *self._after] if add_special_tokens else list(ids)

    def special_id(self, name: str) -> list[int]:
        return [self._special[name]] if name in self._special else []

    def offsets(self, text: str, token_ids: Sequence[int]) -> list[int] | None:
        encoding = self._tokenizer.encode_batch([text])[0] if len(text) > _LONG else self._tokenizer.encode(text)
        if [*self._before, *encoding.ids, *self._after] != list(token_ids):
            return None
        return [0] * len(self._before) + [start for start, _ in encoding.offsets] + [len(text)] * len(self._after)

    def decode(self, token_ids: Sequence[int], keep_special: bool = False) -> str:
        if len(token_ids) > _LONG:
            return str(self._tokenizer.decode_batch([token_ids], skip_special_tokens=not keep_special)[0])
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=not keep_special))

    def token_bytes(self, token_id: int) -> bytes:
        piece = self._tokenizer.id_to_token(token_id) or ""
        if not self._is_byte_level:
            return _piece_bytes(piece)
        alphabet = _byte_level_alphabet()
        # Added tokens are plain text.
        return bytes(map(alphabet.__getitem__, piece)) if all(c in alphabet for c in piece) else piece.encode()

    def definition(self) -> str:
        whole = json.loads(self._tokenizer.to_str())
        return json.dumps(whole | {"added_tokens": [t for t in whole["added_tokens"] if t["id"] < self._vocabulary]})

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._tokenizer.decoder
        return decoder is not None and decoder.decode(["a\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}a"]) == "a a"

    def longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))


class _SentencePiece(Tokenizer):
    def __init__(self, path: Path, add_bos: bool) -> None:
        import sentencepiece  # Few models need it.

        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise UserError(f"cannot read {path} as a SentencePiece model: {error}") from error
        self._add_bos, self._size = add_bos, self._processor.vocab_size()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._processor.encode(text, add_bos=self._add_bos and add_special_tokens))

    def special_id(self, name: str) -> list[int]:
        token_id = self._processor.piece_to_id(name)
        return [token_id] if self._processor.is_control(token_id) else []

    def offsets(self, text: str, token_ids: Sequence[int]) -> list[int] | None:
        if self.encode(text) != list(token_ids):
            return None
        spans = self._processor.encode(text, out_type="offset_mapping")["offsets"]
        return [0] * self._add_bos + [start for start, _ in spans]

    def decode(self, token_ids: Sequence[int], keep_special: bool = False) -> str:
        known = [token_id for token_id in token_ids if token_id < self._size]
        if not keep_special:
            return str(self._processor.decode(known))
        return "".join(
            "".join(map(self._processor.id_to_piece, run)) if is_special else self._processor.decode(list(run))
            for is_special, run in itertools.groupby(known, self._processor.is_control)
        )

    def token_bytes(self, token_id: int) -> bytes:
        return _piece_bytes(self._processor.id_to_piece(token_id)) if token_id < self._size else b""

    def longest_token(self) -> int:
        return max(len(self._processor.id_to_piece(token_id)) for token_id in range(self._size))
