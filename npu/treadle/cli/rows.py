"""What `generate` is asked: a row for each prompt, from its flags and files."""

import dataclasses
import difflib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.config.sampling import Sampling
from treadle.text.conversation import Conversation
from treadle_common.errors import TreadleError, UserError
from treadle_common.text_files import read_text

_SAMPLING = {each.name: each for each in dataclasses.fields(Sampling)}
_CONVERSATION = {each.name: each for each in dataclasses.fields(Conversation)}
_ROLES = ("system", "user", "assistant", "tool")
_LENGTHS = ("max_new_tokens", "max_tokens", "max_completion_tokens")
_KEYS = {"prompt", "system", "response_format", *_LENGTHS, *_SAMPLING, *_CONVERSATION}


@dataclass(eq=False)
class Row:
    where: str
    fields: dict[str, Any] = field(default_factory=dict)
    label: dict[str, Any] = field(default_factory=dict)
    """Its `id`, if it has one, for its result to repeat."""
    may_fail: bool = False
    """Whether the others go on without it."""
    error: TreadleError | None = None

    def fail(self, error: TreadleError) -> None:
        """Says so at once, since the row's turn may be hours away."""
        self.error = (UserError if isinstance(error, UserError) else TreadleError)(f"{self.where}: {error}")
        if not self.may_fail:
            raise self.error from None
        logging.getLogger("treadle").error("error: %s", self.error)

    def prompt(self, is_chat: bool) -> str | Conversation:
        fields = self.fields
        if not ("prompt" in fields or "messages" in fields):
            raise UserError('it must have either "prompt" or "messages"')
        for key in ("prompt", "system"):
            if not isinstance(fields.get(key, ""), str):
                raise UserError(f"{key} must be a string")
        chat = {key: value for key, value in fields.items() if key in _CONVERSATION}
        if not (is_chat or chat or "system" in fields):
            return str(fields["prompt"])
        messages = chat.pop("messages") if "messages" in chat else [{"role": "user", "content": fields["prompt"]}]
        if isinstance(messages, list):
            opening = [{"role": "system", "content": fields["system"]}] if "system" in fields else []
            messages = [*opening, *map(_with_known_role, messages)]
        return Conversation(messages, **chat)

    def sampling(self, default: Sampling) -> Sampling:
        stated = {key: value for key, value in self.fields.items() if key in _SAMPLING}
        if len(lengths := [key for key in _LENGTHS if key in self.fields]) > 1:
            raise UserError(f"give {lengths[0]} or {lengths[1]}, not both")
        if lengths:
            stated["max_new_tokens"] = self.fields[lengths[0]]
        # pandas writes 9 as 9.0 in a column that has gaps.
        stated |= {key: int(value) for key, value in stated.items() if isinstance(value, float) and value.is_integer()}
        if "response_format" in self.fields:
            if "json_schema" in stated:
                raise UserError("give json_schema or response_format, not both")
            stated |= _schema_fields(self.fields["response_format"])
        return dataclasses.replace(default, **stated) if stated else default


def text_rows(path: Path) -> list[Row]:
    return [Row(where, {"prompt": line}) for where, line in _lines(path)]


def json_rows(path: Path) -> Iterator[Row]:
    """A data set's other columns are left out, and each is named where it first comes."""
    named = set[str]()
    for where, line in _lines(path):
        row = Row(where, may_fail=True)
        try:
            given = _object(line)
            row.label = {"id": given.pop("id")} if "id" in given else {}
            given = {key: value for key, value in given.items() if value is not None}
            unused = [key for key in given if key not in _KEYS or (key == "messages" and "prompt" in given)]
            for key in (key for key in unused if key not in named):
                logging.getLogger("treadle").warning("%s: %s", where, _why_unused(key))
            named.update(unused)
            row.fields = _checked({key: value for key, value in given.items() if key not in unused})
        except UserError as error:
            row.fail(error)
        yield row


def _lines(path: Path) -> list[tuple[str, str]]:
    numbered = enumerate(read_text(path).split("\n"), 1)
    if not (lines := [(f"{path}, line {number}", line) for number, line in numbered if line.strip()]):
        raise UserError(f"{path} is empty; put a prompt on each line")
    return lines


def _object(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"it is not JSON: {error}") from error
    if not isinstance(value, str | dict):
        raise UserError('it must be a string, or an object with "prompt" or "messages"')
    return {"prompt": value} if isinstance(value, str) else value


def _why_unused(key: str) -> str:
    if key == "messages":
        return "the key 'messages' is not used in a row that has a 'prompt'"
    close = difflib.get_close_matches(key.lower(), [*_KEYS, "id"], n=1)
    return f"the unknown key {key!r:.100} is not used" + (f"; did you mean {close[0]!r}?" if close else "")


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    """Looks for what only JSON gets wrong. `Sampling` and `Conversation` check the rest."""
    for key, value in fields.items():
        declared = _SAMPLING.get(key) or _CONVERSATION.get(key)
        if declared and declared.type is bool and not isinstance(value, bool):
            raise UserError(f"{key} must be true or false")
        if declared and declared.default == () and not isinstance(value, list | str | int):
            raise UserError(f"{key} must be a list")
    return fields


def _with_known_role(message: Any) -> Any:
    """A template would print any role, or drop its message."""
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        return message
    if (known := role.strip().lower().replace("developer", "system")) not in _ROLES:
        raise UserError(f"a message's role must be one of {', '.join(_ROLES)}, not {role!r:.100}")
    return message | {"role": known}


def _schema_fields(response_format: Any) -> dict[str, Any]:
    match response_format:
        case {"type": "text" | "json_object" as kind, **rest} if not rest:
            return {"json_schema": None if kind == "text" else {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **rest}}:
            return {"json_schema": schema} | ({"strict": rest["strict"] is True} if "strict" in rest else {})
    raise UserError(
        'response_format must be {"type": "text"}, {"type": "json_object"} '
        'or {"type": "json_schema", "json_schema": {"schema": ...}}'
    )
