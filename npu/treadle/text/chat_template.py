"""A checkpoint's chat template, run in Jinja's sandbox with the names that transformers gives templates."""

import datetime
import json
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from treadle.text.conversation import Conversation
from treadle.text.tokenizer_config import named_tokens, read_settings
from treadle_common.errors import UserError
from treadle_common.text_files import read_text


class ChatTemplate:
    def __init__(self, folder: Path, file: Path | None = None) -> None:
        settings = read_settings(folder)
        own_file = file or folder / "chat_template.jinja"
        source = read_text(own_file) if file or own_file.exists() else settings.values.get("chat_template")
        if isinstance(source, list):
            source = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
        if isinstance(source, dict):
            source = source.get("default")
        if not source or not isinstance(source, str):
            raise UserError("this model has no chat template; use an instruction-tuned model, or a plain prompt")
        self._special_tokens = named_tokens(settings)
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_now)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"the chat template in {folder} is broken at line {error.lineno}: {error}") from error

    def render(self, conversation: Conversation) -> str:
        """The conversation, ending where the assistant's answer starts."""
        if conversation.tools or conversation.continue_final_message or conversation.reasoning_effort:
            raise UserError("tools, continue_final_message and reasoning_effort are not supported")
        variables = {
            "tools": None,
            "documents": None,
            **self._special_tokens,
            **(conversation.chat_template_kwargs or {}),
        }
        try:
            return self._template.render(variables, messages=conversation.messages, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"the model's chat template refused the conversation: {error}") from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
