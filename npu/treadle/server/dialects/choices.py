"""What OpenAI's completions and chat completions share: `n` choices, their logprobs, and a stream of chunks."""

import abc
import json
import os
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field

from treadle.engine.sampling.logprobs import Logprob
from treadle.runtime.outputs import Output, Piece
from treadle.server import config
from treadle.server.dialects.bodies import Generate, Schema
from treadle.server.dialects.fields import Count, Object, any_value
from treadle.server.dialects.replies import Reply
from treadle.server.errors import ApiError

TopCount = Annotated[int, Field(ge=0, le=config.MAX_TOP_LOGPROBS)]

_PADDED = 128


class StreamOptions(Object):
    include_obfuscation: bool = False
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Object):
    harmless = any_value("name", "description")
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _schema_fits_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class Choices(Generate):
    length_must_fit = True
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: int = Field(1, ge=1, le=config.MAX_CHOICES)
    best_of: int | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @pydantic.model_validator(mode="after")
    def _all_are_returned(self) -> "Choices":
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported unless it equals n; leave it out", "best_of", "unsupported_field")
        return self

    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def answer_schema(self) -> Schema | None:
        if stated := self.response_format.json_schema:
            return Schema("response_format", stated.definition, stated.strict)
        return Schema("response_format", {"type": "object"}) if self.response_format.type == "json_object" else None

    def overflow(self, tokens: int | None, context: int) -> str:
        return f"This model's maximum context length is {context} tokens"


C = TypeVar("C", bound=Choices)


class ChoicesReply(Reply[C]):
    """Joins strings, since a dict and `json.dumps` for each token would take a visible share of a step."""

    _ID: str
    _WHOLE: str
    _CHUNK: str

    def _prepare(self) -> None:
        self._chunk_head = f"data: {self._head(self._CHUNK)}"
        self._started: set[int] = set()
        self._spellings: dict[int, tuple[str, bytes]] = {}

    def last_events(self, error: ApiError | None) -> str:
        if error:
            return f"data: {json.dumps(error.for_openai())}\n\n"
        has_usage = self._body.stream_options.include_usage
        return f"{self._chunk_head}]{self._usage_field()}}}\n\n" * has_usage + "data: [DONE]\n\n"

    def _events(self, piece: Piece) -> str:
        """One for each token, even if its text is held back: clients time tokens by events."""
        options, token_ids = self._body.stream_options, [] if piece.token_id is None else [piece.token_id]
        choice = self._choice(piece.index, self._delta(piece), token_ids, piece.output, piece.logprobs)
        self._started.add(piece.index)
        rest = self._usage_field() if options.continuous_usage_stats else ',"usage":null' * options.include_usage
        if options.include_obfuscation:  # So that an event's size does not tell an eavesdropper its token's.
            rest += f',"obfuscation":"{os.urandom(_PADDED // 2).hex()[: -len(choice) % _PADDED]}"'
        return f"{self._chunk_head}{choice}]{rest}}}\n\n"

    def _whole(self, outputs: Sequence[Output]) -> str:
        choices = (
            self._choice(index, self._content(output), output.token_ids, output, output.logprobs or ())
            for index, output in enumerate(outputs)
        )
        return f"{self._head(self._WHOLE)}{','.join(choices)}]{self._usage_field()}}}"

    def _head(self, kind: str) -> str:
        names = f'"id":"{self._ID}-{self._id}","created":{self._created},"model":{json.dumps(self._model)}'
        return f'{{{names},"object":"{kind}","choices":['

    def _choice(self, index: int, content: str, ids: list[int], end: Output | None, scores: Sequence[Logprob]) -> str:
        logprobs = self._logprobs(scores) if scores else "null"
        reason = f'"{end.finish_reason}"' if end else "null"
        extra = f',"token_ids":{ids}' if self._body.return_token_ids else ""
        return f'{{"index":{index},{content},"logprobs":{logprobs},"finish_reason":{reason}{extra}}}'

    def _usage_field(self) -> str:
        usage = self._usage
        return (
            f',"usage":{{"prompt_tokens":{usage.prompt},"completion_tokens":{usage.new},'
            f'"total_tokens":{usage.prompt + usage.new},"prompt_tokens_details":{{"cached_tokens":{usage.cached}}},'
            f'"completion_tokens_details":{{"reasoning_tokens":{usage.reasoning}}}}}'
        )

    def _spelling(self, token_id: int) -> tuple[str, bytes]:
        if token_id not in self._spellings:
            raw = self._tokenizer.token_bytes(token_id)
            try:
                text = raw.decode()
            except UnicodeDecodeError:
                text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
            self._spellings[token_id] = text, raw
        return self._spellings[token_id]

    @abc.abstractmethod
    def _delta(self, piece: Piece) -> str: ...

    @abc.abstractmethod
    def _content(self, output: Output) -> str: ...

    @abc.abstractmethod
    def _logprobs(self, scores: Sequence[Logprob]) -> str:
        """Encodes a token at a time: one call for a long answer would hold the GIL, and with it the engine."""
