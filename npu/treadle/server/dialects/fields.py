"""How a body is read. Nothing in it is ignored unless that changes no answer."""

import json
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic

from treadle.config.json_file import levels
from treadle.server import config
from treadle.server.errors import ApiError

_ANY = object()
_TEXT_PARTS = ("text", "input_text", "output_text")


def any_value(*names: str) -> dict[str, Any]:
    """For `Object.harmless`."""
    return dict.fromkeys(names, _ANY)


class Object(pydantic.BaseModel):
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
        harmless = cls.harmless | any_value("cache_control")  # Clients put it on anything.
        for name, value in given.items():
            allowed = harmless.get(name, ())
            if not (name in known or value is None or allowed is _ANY or value in allowed):
                raise ApiError(f"{name[:100]} is not supported by this server; leave it out", name, "unsupported_field")
        return {name: value for name, value in given.items() if name in known and value is not None}


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            other = f", not {kind!r:.100}" if isinstance(kind, str) and kind not in _TEXT_PARTS else ""
            raise ValueError(f'only parts of the form {{"type": "text", "text": ...}} are supported{other}')
    return "\n".join(part["text"] for part in content)


Text = Annotated[str, pydantic.BeforeValidator(_join_parts)]
"""Text, or a list of text parts."""

Count = Annotated[int, pydantic.Field(ge=0, lt=2**63)]

B = TypeVar("B", bound=Object)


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
