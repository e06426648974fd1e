"""What a request's body may hold. Nothing in it is ignored unless that changes no answer."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import Field

from treadle.config.json_file import levels
from treadle.server import config
from treadle.server.errors import ApiError

_ANY = object()
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopCount = Annotated[int, Field(ge=0, le=config.MAX_TOP_LOGPROBS)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class _Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, frozen=True)
    harmless: ClassVar[dict[str, Any]] = {}
    """Fields that are not implemented, each with the values that ask for nothing."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        """Null means the default, as it does to OpenAI."""
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            allowed = cls.harmless.get(name, ())
            if not (name in known or value is None or allowed is _ANY or value in allowed):
                raise ApiError(f"{name[:100]} is not supported by this server; leave it out", name, "unsupported_field")
        return {name: value for name, value in given.items() if name in known and value is not None}


class StreamOptions(_Object):
    include_obfuscation: bool = False
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(_Object):
    harmless = dict.fromkeys(["name", "description", "strict"], _ANY)  # It is always strict.
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _schema_fits_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    def definition(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Message(_Object):
    # The openai package adds `parsed` to a reply that it has parsed, and sends it back with the conversation.
    harmless = {"tool_calls": ([],), "annotations": _ANY, "parsed": _ANY, "type": ("text",)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str = ""
    name: str | None = None

    @pydantic.model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise ValueError('only parts of the form {"type": "text", "text": ...} are supported')
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


_Messages = Annotated[list[Message], Field(min_length=1, max_length=config.MAX_MESSAGES, fail_fast=True)]


class Body(_Object):
    model: str | None = None


class Generate(Body):
    """What completions and chat have in common."""

    harmless = {
        **dict.fromkeys(["user", "metadata", "safety_identifier", "service_tier"], _ANY),
        **dict.fromkeys(["prompt_cache_key", "prompt_cache_retention"], _ANY),
        "min_tokens": (0,),
        "skip_special_tokens": (True,),
        "store": (False,),
    }
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: int = Field(1, ge=1, le=config.MAX_CHOICES)
    best_of: int | None = None
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(max_length=config.MAX_STOP_LENGTH)]] = Field(
        [], max_length=config.MAX_STOPS, fail_fast=True
    )
    stop_token_ids: list[int] = Field([], max_length=config.MAX_BIASES, fail_fast=True)
    ignore_eos: bool = False
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat | None = None
    regex: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @pydantic.model_validator(mode="after")
    def _all_are_returned(self) -> "Generate":
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported unless it equals n; leave it out", "best_of", "unsupported_field")
        return self

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _list_of_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _ids_as_keys(cls, biases: Any) -> Any:
        if not isinstance(biases, dict):
            return biases
        if len(biases) > config.MAX_BIASES:
            raise ValueError(f"it has {len(biases)} entries, and the limit is {config.MAX_BIASES}")
        if not all(key.isdecimal() for key in biases):
            raise ValueError("its keys must be token ids")
        return {int(key): bias for key, bias in biases.items()}

    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def choice_count(self) -> int:
        return self.n


class Completion(Generate):
    harmless = Generate.harmless | {"suffix": ("",)}
    prompt: list[Any]
    """Of strings or of lists of token ids, whichever form it came in."""
    echo: bool = False
    logprobs: _TopCount | None = None

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _list_of_prompts(cls, prompt: Any) -> Any:
        # By hand, because a union would report each of a million wrong items for each of its members.
        if isinstance(prompt, str) or _is_ids(prompt):
            return [prompt]
        if not (isinstance(prompt, list) and all(isinstance(each, str) or _is_ids(each) for each in prompt)):
            raise ValueError("it must be text, token ids, or a list of either")
        if len(prompt) > config.MAX_PROMPTS:
            raise ValueError(f"it holds {len(prompt)} prompts, and the limit is {config.MAX_PROMPTS}")
        return prompt

    def choice_count(self) -> int:
        return self.n * len(self.prompt)


class Chat(Generate):
    harmless = Generate.harmless | {
        "add_generation_prompt": (True,),
        "chat_template_kwargs": ({},),
        "continue_final_message": (False,),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "parallel_tool_calls": _ANY,
        "tool_choice": ("none", "auto"),
        "tools": ([],),
    }
    messages: _Messages
    logprobs: bool = False
    top_logprobs: _TopCount = 0


class Tokenize(Body):
    harmless = {"add_generation_prompt": (True,)}
    prompt: str | None = None
    messages: _Messages | None = None
    add_special_tokens: bool = True


class Detokenize(Body):
    tokens: list[int] = Field(fail_fast=True)


B = TypeVar("B", bound=Body)


def parse(kind: type[B], raw: bytearray) -> B:
    try:
        given = json.loads(raw)
        is_too_deep = len(list(levels(given))) > config.MAX_NESTING
    except RecursionError:
        is_too_deep = True
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from error
    if is_too_deep:
        raise ApiError(f"the body nests more than {config.MAX_NESTING} levels deep")
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        raise ApiError(f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}", param) from error


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)
