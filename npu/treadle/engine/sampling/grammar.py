"""Holds an answer to a schema, a regex, a choice or a grammar, and a reply's calls to their tools, with llguidance."""

import concurrent.futures
import functools
import json
import threading
from collections.abc import Set
from typing import Any

import llguidance
import numpy as np

from treadle.backends.step import Logits
from treadle.config.sampling import Sampling
from treadle.engine.sampling.reply_rules import ANSWER, reply_grammar
from treadle.text import schemas
from treadle.text.replies.syntax import ReplyForm
from treadle.text.tokenizer import Tokenizer
from treadle_common.errors import UserError, located

# llguidance follows `$ref` by recursion, at up to 16 kB for each key, and an overflow would end the process. A stack
# takes memory only where it is touched.
_STACK_BYTES = 128 << 20
_STACK_LOCK = threading.Lock()
_LONGEST_TOKEN = 64  # Bytes. Passing over a longer one costs only a step.
_KEPT_REPLIES = 8  # An agent sends the same tools with every turn.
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

    def allows(self, token_id: int) -> bool:
        """Far cheaper than `apply`, which tries every token."""
        return self._matcher.validate_tokens([token_id]) == 1

    def apply(self, logits: Logits) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self.check("could not be enforced to the end")
        np.putmask(logits, allowed == 0, -np.inf)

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
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._index: llguidance.LLTokenizer | None = None
        self._obstacle = "it needs tokenizer.json and an end-of-sequence token"
        self._eos_ids = sorted(filter(tokenizer.token_bytes, eos_ids))
        self._reply = functools.lru_cache(_KEPT_REPLIES)(self._reply_of)
        self._check_tool = functools.lru_cache(1024)(self._tool_of)
        if self._eos_ids and (definition := tokenizer.definition()):
            try:
                self._index = llguidance.LLTokenizer(definition, vocabulary, self._eos_ids)
            except ValueError as error:
                self._obstacle = str(error)

    def compile(self, sampling: Sampling, form: ReplyForm | None = None) -> Constraint:
        """With a `form`, the sampling's constraint holds only the reply's text."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            with _STACK_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                compiled = pool.submit(self._compile, sampling, form)
                threading.stack_size(usual)
            return compiled.result()

    def _compile(self, sampling: Sampling, form: ReplyForm | None) -> Constraint:
        what, answer = _answer(sampling) if sampling.has_grammar else ("tool's schema", "")
        if self._index is None:
            raise UserError(f"this model cannot follow a {what}: {self._obstacle}")
        if form is None:
            return _start(self._index, answer, what)
        if answer:
            _start(self._spelt_out, answer, what)  # So that its faults are told as its own.
        for name, schema in form.tools.items():
            with located(f"the tool {name}"):
                self._check_tool(json.dumps(schema))
        try:
            lark = reply_grammar(form)
        except RecursionError:
            raise UserError("the tools' schemas refer to one another too deeply; simplify them") from None
        grammars = [{"lark_grammar": lark}]
        if answer:
            (inner,) = json.loads(answer)["grammars"] if answer.startswith("{") else [{"lark_grammar": answer}]
            grammars.append(inner | {"name": ANSWER})
        return self._reply(json.dumps({"grammars": grammars}), what)

    def _reply_of(self, grammar: str, what: str) -> Constraint:
        return _start(self._spelt_out, grammar, what)

    def _tool_of(self, schema: str) -> None:
        _start(self._spelt_out, _translate("schema", schema), "schema")

    @functools.cached_property
    def _spelt_out(self) -> llguidance.LLTokenizer:
        """An index in which a special token is the text that spells it, as it is to a reply's reader."""
        tokenizer, eos_ids = self._tokenizer, self._eos_ids
        return llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Vocabulary(tokenizer, self._vocabulary, eos_ids)), eos_token=eos_ids
        )


class _Vocabulary:
    """As llguidance wants one described."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: list[int]) -> None:
        self.tokens, self._tokenizer = list(map(tokenizer.token_bytes, range(size))), tokenizer
        self.bos_token_id, self.eos_token_id, self.special_token_ids = None, eos_ids[0], eos_ids

    def __call__(self, text: str) -> list[int]:
        """The tokens of a text that a grammar forces. A tokenizer may add a space, and then the longest tokens do."""
        ids, rest = self._tokenizer.encode(text, add_special_tokens=False), text.encode()
        if (
            all(i < len(self.tokens) and i not in self.special_token_ids for i in ids)
            and b"".join(self.tokens[i] for i in ids) == rest
        ):
            return ids
        ids = []
        while size := next((n for n in range(min(len(rest), _LONGEST_TOKEN), 0, -1) if rest[:n] in self._ids), 0):
            ids.append(self._ids[rest[:size]])
            rest = rest[size:]
        return ids

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {token: i for i, token in enumerate(self.tokens) if i not in self.special_token_ids}


def _start(index: llguidance.LLTokenizer, grammar: str, what: str) -> Constraint:
    matcher = llguidance.LLMatcher(index, grammar, log_level=0, limits=llguidance.LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # A grammar that nothing satisfies may show only here.
    constraint = Constraint(matcher, what)
    constraint.check("cannot be enforced")
    return constraint


def _answer(sampling: Sampling) -> tuple[str, str]:
    """What the constraint is called, and its grammar."""
    kinds = {"schema": sampling.json_schema, "regex": sampling.regex, "grammar": sampling.grammar}
    what = next((name for name, given in kinds.items() if given is not None), "choice")
    if sampling.json_schema is not None:
        text = json.dumps(schemas.enforceable(schemas.checked(sampling.json_schema), sampling.strict))
    elif len(text := "".join(sampling.choice) + (sampling.regex or sampling.grammar or "")) > schemas.MOST_BYTES:
        raise UserError(f"the {what} has {len(text)} bytes, and the limit is {schemas.MOST_BYTES}")
    elif sampling.choice:  # As one lexeme, in which no choice hides a longer one.
        text = "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in sampling.choice)
    return what, _translate(what, text)


def _translate(what: str, text: str) -> str:
    try:
        if what == "schema":
            return llguidance.LLMatcher.grammar_from_json_schema(text, _LAYOUT)
        if what == "regex":
            return llguidance.LLMatcher.grammar_from_regex(text)
        return llguidance.grammar_from("grammar", text.removeprefix("\ufeff"))
    except ValueError as error:
        raise UserError(f"the {what} is not valid: {error}") from error
