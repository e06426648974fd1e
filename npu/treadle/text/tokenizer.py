"""A checkpoint's tokenizer.json, or a SentencePiece model."""

import abc
import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from treadle.config.json_file import Config, read_json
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
        ids = self.encode(name, add_special_tokens=False)
        return ids if len(ids) == 1 and not self.decode(ids) else []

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

    def special_id(self, name: str) -> list[int]:
        return []

    def longest_token(self) -> int:
        return 1


def load_tokenizer(folder: Path, vocab_file: Path | None) -> Tokenizer:
    if vocab_file:
        add_bos = read_json(folder / "tokenizer_config.json", optional=True).get("add_bos_token")
        return _SentencePiece(vocab_file, bool(add_bos))
    if not (folder / "tokenizer.json").exists():
        raise UserError(f"{folder} has no tokenizer.json; add one, or name a SentencePiece model with --vocab-file")
    return _Json(folder / "tokenizer.json")


def special_tokens(folder: Path) -> dict[str, Any]:
    """`eos_token`, `bos_token` and their like, as the checkpoint names them."""
    older, newer = (read_json(folder / f, optional=True) for f in ("special_tokens_map.json", "tokenizer_config.json"))
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (older | newer).items()
        if name.endswith("_token") and token is not None
    }


def eos_ids(folder: Path, tokenizer: Tokenizer) -> frozenset[int]:
    """Every token that ends an answer, whichever file names it. Often only the tokenizer names a chat's."""
    generation, config = (Config.read(folder / f, optional=True) for f in ("generation_config.json", "config.json"))
    ids = {i for each in (generation, config, config.section("text_config")) for i in each.items("eos_token_id", int)}
    if isinstance(name := special_tokens(folder).get("eos_token"), str):
        ids.update(tokenizer.special_id(name))
    return frozenset(ids)


def _piece_bytes(piece: str) -> bytes:
    """SentencePiece's spelling of a lone byte and of a space."""
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """A printable byte stands for itself, and the others are numbered from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


class _Json(Tokenizer):
    def __init__(self, path: Path) -> None:
        text = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{path} is not a valid tokenizer: {error}") from error
        # Settings left in the file by a training run would silently cut or pad prompts.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _LONG:
            return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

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
        return str(self._tokenizer.to_str())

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
