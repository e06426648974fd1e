"""The requests of a model that pools: texts to embed, or to rank against a query."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from treadle.backends.step import Logits
from treadle.engine.request import Request
from treadle.model.layers.token_types import TokenTypes
from treadle.model.spec import Spec
from treadle.runtime.prompts import Prompt, Prompts
from treadle.runtime.settings import Settings
from treadle.runtime.source import Source
from treadle.text.truncation import Tokens, TruncatingTokenizer, stated_limit
from treadle_common.errors import TreadleError, UserError


class Pooled(Request):
    """Wants one row for all of its tokens: an embedding, or a score."""

    def __init__(self, tokens: Tokens, width: int, normalize: bool) -> None:
        super().__init__(tokens.ids, wanted=len(tokens.ids) - 1)
        self.token_types, self._normalize = tokens.types, normalize
        self.row = np.empty(width, np.float32)
        self.emit: Callable[[Pooled | TreadleError], object] = lambda event: None

    def receive(self, output: Logits | int) -> None:
        row = np.asarray(output, np.float64)[: len(self.row)]
        if not math.isfinite(length := math.sqrt(np.square(row).sum())):
            raise TreadleError("the model's output is not finite; its weights may be damaged")
        self.row[:] = row / max(length, 1e-12) if self._normalize else row
        self.emit(self)

    def fail(self, error: TreadleError) -> None:
        super().fail(error)
        self.emit(error)


def check_settings(spec: Spec, settings: Settings) -> None:
    """Refuses what does not apply to a model that pools."""
    asked = {
        "drafting (--next-n)": settings.next_n,
        "--lora": settings.adapters,
        "--chat-template": settings.chat_template,
        "--generation-config": settings.generation_config,
        "--vocab-file": settings.vocab_file,
        "--kv-cache-bytes": spec.is_encoder and settings.kv_cache_bytes,
        "--kv-cache-dtype": spec.is_encoder and settings.kv_cache_dtype != "auto",
    }
    if names := [name for name, value in asked.items() if value]:
        raise UserError(f"{names[0]} does not apply to an embedding or reranking model; leave it out")
    if settings.backend not in ("cpu", "reference"):
        raise UserError(f"the {settings.backend} backend runs no embedding or reranking model; use --backend reference")


def token_limit(source: Source, settings: Settings, context: int) -> int:
    """The most tokens of a text. --max-context wins over the model's files."""
    assert source.spec.pooling
    stated = source.spec.pooling.config.max_tokens or stated_limit(source.folder)
    return context if settings.max_context else min(stated or context, context)


class Embedder:
    def __init__(self, source: Source, prompts: Prompts) -> None:
        pooling = source.spec.pooling
        assert pooling
        self.is_reranker, self.width = bool(pooling.classifier), source.spec.width
        self._name, self._config, self._prompts = source.name, pooling.config, prompts
        prologue = source.spec.prologue
        self._types = prologue.table.shape[0] if isinstance(prologue, TokenTypes) else 1
        if not (source.folder / "tokenizer.json").exists():
            raise UserError(f"{source.folder} has no tokenizer.json; add one")
        self._tokenizer = TruncatingTokenizer(
            source.folder, prompts.context, pooling.config.lower_case, self.is_reranker
        )
        self._has_warned = False

    def check(self, texts: Sequence[Prompt]) -> None:
        """Finds a bad one among many before the first has started."""
        for name, text in _named(texts, 0):
            if isinstance(text, str) or self.is_reranker:
                _checked(text, name)
            else:
                self._given(text, name)

    def embeddings(
        self, texts: Sequence[Prompt], start: int = 0, prompt_name: str | None = None, dimensions: int | None = None
    ) -> list[Pooled]:
        """Token ids run as they are, with no prompt and no cut. `start` counts the call's earlier texts."""
        if self.is_reranker:
            raise UserError(f"{self._name} is a reranker, and gives no embeddings; use rerank")
        if dimensions is not None and (type(dimensions) is not int or not 1 <= dimensions <= self.width):
            raise UserError(f"dimensions must be a whole number from 1 to {self.width}, not {dimensions!r:.100}")
        prompts = self._config.prompts
        if prompt_name is not None and prompt_name not in list(prompts):
            raise UserError(f"there is no prompt {prompt_name!r:.100}; the model has {', '.join(prompts) or 'none'}")
        prompt = self._config.default_prompt if prompt_name is None else prompts[prompt_name]
        strings = [prompt + _checked(text, name) for name, text in _named(texts, start) if isinstance(text, str)]
        if prompt_name is not None and len(strings) < len(texts):
            raise UserError("prompt_name applies to texts, and not to token ids")
        encoded = iter(self._encode(strings))
        tokens = [
            next(encoded) if isinstance(text, str) else self._given(text, name) for name, text in _named(texts, start)
        ]
        return self._requests(tokens, start, dimensions or self.width, self._config.normalize)

    def scores(self, query: str, texts: Sequence[str], start: int = 0) -> list[Pooled]:
        if not self.is_reranker:
            raise UserError(f"{self._name} is an embedding model, and gives no scores; use embed, or a reranker")
        first = self._config.default_prompt + _checked(query, "the query")
        tokens = self._encode([_checked(text, name) for name, text in _named(texts, start)], first)
        return self._requests(tokens, start, 1, False)

    def _encode(self, texts: Sequence[str], first: str | None = None) -> list[Tokens]:
        encoded, limit = self._tokenizer.encode(texts, first), self._prompts.context
        if not self._has_warned and any(len(each.ids) == limit for each in encoded):
            self._has_warned = True
            logging.getLogger("treadle").warning("only the first %d tokens of a text count; the rest is cut", limit)
        # As in transformers, a model with one type of token takes no notice of the tokenizer's.
        return encoded if self._types > 1 else [Tokens(each.ids, []) for each in encoded]

    def _given(self, token_ids: Prompt, name: str) -> Tokens:
        if isinstance(token_ids, bytes | bytearray):
            raise UserError(f"{name} must be text or a list of token ids, not bytes")
        return Tokens(self._prompts.token_ids(token_ids, name, room=0), [])

    def _requests(self, tokens: Sequence[Tokens], start: int, width: int, normalize: bool) -> list[Pooled]:
        for number, (ids, types) in enumerate(tokens, start + 1):
            if not ids:
                raise UserError(f"text {number} is empty")
            if max(ids) >= self._prompts.vocabulary or max(types, default=0) >= self._types:
                raise UserError(f"the tokenizer gives text {number} a token, or a type of token, that the model lacks")
        return [Pooled(each, width, normalize) for each in tokens]


def _named(texts: Iterable[Prompt], start: int) -> Iterable[tuple[str, Prompt]]:
    return ((f"text {number}", text) for number, text in enumerate(texts, start + 1))


def _checked(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} is not valid Unicode at character {error.start}; pass it as UTF-8") from error
    return text
