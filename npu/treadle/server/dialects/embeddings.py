"""OpenAI's /v1/embeddings, and Cohere's and Jina's /v1/rerank."""

import abc
import base64
import json
import math
from collections.abc import Sequence
from typing import Any, Literal

import pydantic
from pydantic import Field

from treadle.runtime.embedder import Embedder, Pooled
from treadle.server import config
from treadle.server.dialects.bodies import Body
from treadle.server.dialects.fields import any_value


class Pool(Body):
    """A body for a model that pools."""

    harmless = any_value("user", "priority")

    @abc.abstractmethod
    def text_count(self) -> int: ...

    @abc.abstractmethod
    def requests(self, embedder: Embedder) -> list[Pooled]: ...

    @abc.abstractmethod
    def _results(self, done: Sequence[Pooled]) -> dict[str, Any]: ...

    def reply(self, request_id: str, model: str, done: Sequence[Pooled]) -> str:
        tokens = sum(len(each.token_ids) for each in done)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json.dumps({"id": request_id, "model": model, **self._results(done), "usage": usage})


class Embeddings(Pool):
    input: list[Any] = Field(min_length=1, max_length=config.MAX_TEXTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        def is_one(each: Any) -> bool:
            return isinstance(each, str) or (isinstance(each, list) and all(type(item) is int for item in each))

        if given != [] and is_one(given):
            return [given]
        if not isinstance(given, list) or not all(map(is_one, given)):
            raise ValueError("it must be a string, a list of token ids, or a list of those")
        return given

    def text_count(self) -> int:
        return len(self.input)

    def requests(self, embedder: Embedder) -> list[Pooled]:
        return embedder.embeddings(self.input, prompt_name=self.prompt_name, dimensions=self.dimensions)

    def _results(self, done: Sequence[Pooled]) -> dict[str, Any]:
        is_packed = self.encoding_format == "base64"
        rows = (
            base64.b64encode(each.row.astype("<f4").tobytes()).decode() if is_packed else each.row.tolist()
            for each in done
        )
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return {"object": "list", "data": data}


class Rerank(Pool):
    query: str
    documents: list[str] = Field(min_length=1, max_length=config.MAX_TEXTS, fail_fast=True)
    top_n: int = Field(0, ge=0)
    """0 is all."""
    return_documents: bool = True
    raw_scores: bool = False

    @pydantic.field_validator("documents", mode="before")
    @classmethod
    def _as_texts(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        return [each["text"] if isinstance(each, dict) and list(each) == ["text"] else each for each in given]

    def text_count(self) -> int:
        return len(self.documents)

    def requests(self, embedder: Embedder) -> list[Pooled]:
        return embedder.scores(self.query, self.documents)

    def _results(self, done: Sequence[Pooled]) -> dict[str, Any]:
        scores = [float(each.row[0]) for each in done]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results = [
            {"index": index, "relevance_score": scores[index] if self.raw_scores else _sigmoid(scores[index])}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            for index in best
        ]
        return {"results": results}


def _sigmoid(x: float) -> float:
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))
