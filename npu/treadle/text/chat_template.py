"""A checkpoint's chat template, run in Jinja's sandbox with the names that transformers gives templates."""

import copy
import datetime
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from treadle.text.conversation import Message
from treadle.text.tokenizer_config import named_tokens, read_settings
from treadle_common.errors import UserError
from treadle_common.text_files import read_text


class ChatTemplate:
    def __init__(self, folder: Path, file: Path | None = None, for_tools: bool = False) -> None:
        """`file` replaces the checkpoint's template. Some checkpoints have a second one `for_tools`."""
        settings = read_settings(folder)
        own_files = [*[folder / "additional_chat_templates/tool_use.jinja"] * for_tools, folder / "chat_template.jinja"]
        file = file or next(filter(Path.exists, own_files), None)
        source = read_text(file) if file else settings.values.get("chat_template")
        if isinstance(source, list):
            source = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
        if isinstance(source, dict):
            source = (for_tools and source.get("tool_use")) or source.get("default")
        if file and not source:
            raise UserError(f"the chat template {file} is empty")
        if not source or not isinstance(source, str):
            raise UserError("this model has no chat template; use an instruction-tuned model, or a plain prompt")
        self.source, self._special_tokens = source, named_tokens(settings)
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_now)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"the chat template in {file or folder} is broken at line {error.lineno}: {error}"
            ) from error

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        given = {"documents": None, **self._special_tokens, **(variables or {}), "messages": messages, "tools": tools}
        try:  # On a copy, since some templates change lists.
            return self._template.render(copy.deepcopy(given), add_generation_prompt=add_generation_prompt)
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"the model's chat template refused the conversation: {error}") from error


class _Sandbox(jinja2.sandbox.SandboxedEnvironment):
    """A list may grow only as long as a range may be, or a loop that appends to its own list would never end."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, list) and len(obj) > jinja2.sandbox.MAX_RANGE:
            raise OverflowError(f"a list has more than {jinja2.sandbox.MAX_RANGE} items")
        return super().is_safe_attribute(obj, attr, value)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
