"""What every dialect's body may hold, and what `intake` asks of it."""

import abc
from typing import Annotated, Any, ClassVar, NamedTuple

import pydantic
from pydantic import Field

from treadle.server import config
from treadle.server.dialects.fields import Object, any_value
from treadle.text.conversation import Conversation

_Penalty = Annotated[float, Field(ge=-2, le=2)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=config.MAX_STOP_LENGTH)]],
    Field(max_length=config.MAX_STOPS, fail_fast=True),
    pydantic.BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Schema(NamedTuple):
    param: str
    """The field that gave it."""
    definition: dict[str, Any]
    strict: bool = False


class Body(Object):
    model: str | None = None


class Generate(Body):
    """The sampling fields, which every dialect takes under the names of `Sampling`."""

    harmless = {
        **any_value("user", "metadata", "safety_identifier", "service_tier", "priority", "store", "keep_alive"),
        **any_value("cache_prompt", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        "min_tokens": (0,),
    }
    prompt_param: ClassVar[str] = "messages"
    length_must_fit: ClassVar[bool] = False
    """Whether to refuse a length that the context has no room for. If not, the answer ends where the context does."""

    n: int = Field(1, ge=1, le=1)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = []
    stop_token_ids: list[int] = Field([], max_length=config.MAX_BIASES, fail_fast=True)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    regex: str | None = None
    choice: list[str] = Field([], fail_fast=True)
    grammar: str | None = None
    stream: bool = False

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

    def choice_count(self) -> int:
        return self.n

    def constraints(self) -> list[str]:
        """The fields for which a grammar must be compiled."""
        names = [
            name for name in ("regex", "choice", "grammar", "tools") if getattr(self, name, None) not in (None, [])
        ]
        return [schema.param, *names] if (schema := self.answer_schema()) else names

    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to score beside each one. With None, nothing is scored."""
        return None

    @abc.abstractmethod
    def asked_tokens(self) -> int | None: ...

    @abc.abstractmethod
    def answer_schema(self) -> Schema | None: ...

    @abc.abstractmethod
    def overflow(self, tokens: int | None, context: int) -> str:
        """The words by which the dialect's clients know that they must shorten a conversation."""


class Conversing(Body):
    """A body that holds a conversation."""

    chat_template_kwargs: dict[str, Any] = {}

    @abc.abstractmethod
    def conversation(self) -> Conversation: ...


def function_tool(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def function_choice(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def function_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
