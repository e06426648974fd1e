"""Holds an answer to a JSON schema, with llguidance."""

import json
from typing import Any

import llguidance
import numpy as np

from treadle.prompts import Prompts
from treadle.server import config
from treadle.server.bodies import levels
from treadle.server.errors import ApiError
from treadle.step import Logits
from treadle_common.errors import UserError

STACK_BYTES = 128 << 20
"""For any thread that calls llguidance, which follows `$ref` by recursion, at up to 16 kB for each key of a schema.

An overflow would end the process. A stack takes memory only where it is touched.
"""

# Given free white space, a small model may write nothing else until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    """Made at start: indexing a vocabulary takes about a second, in which no stream would move."""

    def __init__(self, prompts: Prompts) -> None:
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._obstacle = "it needs tokenizer.json and an end-of-sequence token"
        eos_ids = sorted(filter(prompts.tokenizer.token_bytes, prompts.eos_ids))  # Those that the tokenizer knows.
        if eos_ids and (definition := prompts.tokenizer.definition()):
            try:
                self._tokenizer = llguidance.LLTokenizer(definition, prompts.vocabulary, eos_ids)
            except ValueError as error:
                self._obstacle = str(error)

    def compile(self, schema: dict[str, Any]) -> llguidance.LLMatcher:
        if self._tokenizer is None:
            raise _refusal(f"this model cannot follow a schema: {self._obstacle}")
        parts = list(levels(schema))
        if len(parts) > config.MAX_SCHEMA_NESTING:
            raise _refusal(f"the schema nests more than {config.MAX_SCHEMA_NESTING} levels deep")
        keys = sum(len(part) for level in parts for part in level if isinstance(part, dict))
        if keys > config.MAX_SCHEMA_KEYS:
            raise _refusal(f"the schema has {keys} keys, and the limit is {config.MAX_SCHEMA_KEYS}")
        if "x-guidance" in schema:
            raise _refusal("x-guidance is not supported, since it could loosen the schema")
        if len(text := json.dumps(schema, separators=(",", ":"))) > config.MAX_SCHEMA_BYTES:
            raise _refusal(f"the schema has {len(text)} bytes, and the limit is {config.MAX_SCHEMA_BYTES}")
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_LAYOUT)
        except ValueError as error:
            raise _refusal(f"the schema is not valid: {error}") from error
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # A schema that nothing satisfies may show only here.
        if matcher.is_error():
            raise _refusal(f"the schema cannot be enforced: {_reason(matcher)}")
        return matcher


class Constraint:
    """One answer's place in a grammar."""

    def __init__(self, start: llguidance.LLMatcher) -> None:
        self._matcher = start.deep_copy()

    def mask(self, logits: Logits) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        logits[allowed == 0] = -np.inf

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise UserError(f"response_format: the schema could not be enforced to the end: {_reason(self._matcher)}")


def _reason(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0]


def _refusal(message: str) -> ApiError:
    return ApiError(f"response_format: {message}", "response_format")
