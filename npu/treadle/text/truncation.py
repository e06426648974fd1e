"""Tokenises texts, and pairs of them, for a model that pools: each is cut to a limit, as transformers cuts it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from treadle.text.tokenizer_config import configure, read_settings
from treadle_common.errors import UserError
from treadle_common.text_files import read_text

_CHARACTERS_A_TOKEN = 32  # Far more than any language has.


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    """Which text of a pair each token belongs to, as the model counts them."""


def stated_limit(folder: Path) -> int | None:
    settings = read_settings(folder)
    return int(settings.number("model_max_length")) if "model_max_length" in settings else None


class TruncatingTokenizer:
    def __init__(self, folder: Path, limit: int, lower_case: bool, for_pairs: bool) -> None:
        settings, self._limit = read_settings(folder), limit
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
        settings.with_defaults(truncation_side="right").choice("truncation_side", ["right"])
        if limit <= (around := tokenizer.num_special_tokens_to_add(for_pairs)):
            raise UserError(f"a limit of {limit} tokens leaves no room beside the model's own {around}; raise it")
        configure(tokenizer, settings, folder)
        kind, normalizer = settings.text("tokenizer_class", ""), tokenizer.normalizer
        if kind.startswith("Bert") and isinstance(normalizer, normalizers.BertNormalizer):
            tokenizer.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=settings.switch("tokenize_chinese_chars", True),
                strip_accents=settings.switch("strip_accents", False) if "strip_accents" in settings else None,
                lowercase=settings.switch("do_lower_case", True),
            )
        elif kind.startswith("Roberta") and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
            tokenizer.pre_tokenizer.add_prefix_space = settings.switch("add_prefix_space", False)
        if lower_case:
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
            )
        tokenizer.no_padding()
        tokenizer.enable_truncation(limit)

    def encode(self, texts: Sequence[str], first: str | None = None) -> list[Tokens]:
        """With `first`, each text is the second of a pair, and the longer of the two is cut."""
        starts = [self._start(text) for text in texts]
        first = first and self._start(first)
        given = starts if first is None else [(first, text) for text in starts]
        return [Tokens(each.ids, each.type_ids) for each in self._tokenizer.encode_batch_fast(given)]

    def _start(self, text: str) -> str:
        """Enough of it to fill the limit, since tokenising megabytes takes seconds."""
        size = self._limit * _CHARACTERS_A_TOKEN
        while 2 * size < len(text):
            if len(self._tokenizer.encode_batch_fast([text[:size]], add_special_tokens=False)[0]) == self._limit:
                return text[: 2 * size]  # Well past the last word that counts.
            size *= 4
        return text
