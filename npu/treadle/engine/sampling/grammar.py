"""Holds an answer to a JSON schema or a regular expression, with llguidance."""

import concurrent.futures
import json
import threading
from collections.abc import Mapping, Set
from typing import Any

import llguidance
import numpy as np

from treadle.backends.step import Logits
from treadle.config.json_file import levels
from treadle.config.sampling import Sampling
from treadle.text.tokenizer import Tokenizer
from treadle_common.errors import UserError

_MOST_NESTING, _MOST_KEYS, _MOST_BYTES = 32, 4096, 64 << 10
# llguidance follows `$ref` by recursion, at up to 16 kB for each key, and an overflow would end the process. A stack
# takes memory only where it is touched.
_STACK_BYTES = 128 << 20
_STACK_LOCK = threading.Lock()
# Given free white space, a small model may write nothing else until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# For llguidance's errors that name its own insides, or advise an option that Treadle does not offer.
_REASONS = {
    "NoExtensionBias": "no text satisfies it, as when a $ref leads only back to itself",
    "coerce_one_of": "the alternatives of a oneOf may overlap; use anyOf, or make them exclude each other",
    "Too many items": "it is too ambiguous, or a required $ref leads back to itself; simplify it",
    "fuel": "it takes too much work; lower its counts and lengths, or simplify its patterns",
}


class Constraint:
    """One answer's place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, what: str) -> None:
        self._matcher, self._what = matcher, what

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._what)

    def apply(self, logits: Logits) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self.check("could not be enforced to the end")
        logits[allowed == 0] = -np.inf

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self.check("could not be enforced to the end")

    def check(self, problem: str) -> None:
        if self._matcher.is_error():
            error = " ".join(self._matcher.get_error().split())
            reason = next((plain for sign, plain in _REASONS.items() if sign in error), error[:500])
            raise UserError(f"the {self._what} {problem}: {reason}")


class Grammars:
    """Indexes a vocabulary, which takes about a second."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: Set[int]) -> None:
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._obstacle = "it needs tokenizer.json and an end-of-sequence token"
        known = sorted(filter(tokenizer.token_bytes, eos_ids))
        if known and (definition := tokenizer.definition()):
            try:
                self._tokenizer = llguidance.LLTokenizer(definition, vocabulary, known)
            except ValueError as error:
                self._obstacle = str(error)

    def compile(self, sampling: Sampling) -> Constraint:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            with _STACK_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                compiled = pool.submit(self._compile, sampling.json_schema, sampling.regex or "")
                threading.stack_size(usual)
            return compiled.result()

    def _compile(self, schema: Mapping[str, Any] | None, regex: str) -> Constraint:
        what, matchers = "regex" if schema is None else "schema", llguidance.LLMatcher
        if self._tokenizer is None:
            raise UserError(f"this model cannot follow a {what}: {self._obstacle}")
        if len(text := regex if schema is None else _checked(dict(schema))) > _MOST_BYTES:
            raise UserError(f"the {what} has {len(text)} bytes, and the limit is {_MOST_BYTES}")
        try:
            grammar = (
                matchers.grammar_from_regex(text)
                if schema is None
                else matchers.grammar_from_json_schema(text, _LAYOUT)
            )
        except ValueError as error:
            raise UserError(f"the {what} is not valid: {error}") from error
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = matchers(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # A grammar that nothing satisfies may show only here.
        constraint = Constraint(matcher, what)
        constraint.check("cannot be enforced")
        return constraint


def _checked(schema: dict[str, Any]) -> str:
    keys = 0
    for depth, level in enumerate(levels(schema), 1):
        keys += sum(len(part) for part in level if isinstance(part, dict))
        if depth > _MOST_NESTING:
            raise UserError(f"the schema nests more than {_MOST_NESTING} levels deep")
        if keys > _MOST_KEYS:
            raise UserError(f"the schema has {keys} keys or more, and the limit is {_MOST_KEYS}")
    if "x-guidance" in schema:
        raise UserError("x-guidance is not supported, since it could loosen the schema")
    try:
        return json.dumps(schema, separators=(",", ":"))
    except TypeError as error:
        raise UserError(f"the schema is not JSON: {error}") from error
