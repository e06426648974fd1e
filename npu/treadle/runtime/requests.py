"""What is asked of the engine, by Python, the command line and HTTP alike: a continuation, or a sequence's logits."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from treadle.backends.step import NO_TOKEN, Draw, Logits
from treadle.config.sampling import Sampling
from treadle.engine.request import Request
from treadle.engine.sampling.logprobs import Logprob, Scorer
from treadle.engine.sampling.penalties import Penalties, has_penalties
from treadle.engine.sampling.sampler import NOT_FINITE, noise, sample
from treadle.runtime.answers import Answer, News
from treadle.runtime.outputs import FinishReason, Output, Piece
from treadle.runtime.prompts import Prompts, Turn
from treadle.text import schemas
from treadle.text.replies.syntax import ReplyForm
from treadle_common.errors import TreadleError, UserError, located

if TYPE_CHECKING:
    from treadle.engine.sampling.grammar import Constraint

Emit = Callable[[Piece | TreadleError], object]


class Decoding:
    """A `Sampling`, checked against a model and compiled for it. Any number of requests may share one."""

    def __init__(self, sampling: Sampling, prompts: Prompts, turn: Turn | None = None) -> None:
        """With a `turn`, the answers are replies in its conversation."""
        prompts.check_ids(list(sampling.logit_bias or ()), "logit_bias")
        prompts.check_ids(sampling.stop_token_ids, "stop_token_ids")
        self.sampling, self.prompts, self.turn = sampling, prompts, turn
        self.adapter = prompts.adapter(sampling.adapter)
        self.form = form = _enforceable(turn.form, sampling) if turn else None
        is_constrained = sampling.has_grammar or (form and form.syntaxes)
        if is_constrained and sampling.ignore_eos:
            raise UserError("ignore_eos cannot go with tools, since a call ends the answer")
        self.constraint = prompts.grammars.compile(sampling, form) if is_constrained else None
        # A special token has no text in which a stop string could be found, so one that spells it stops at the token.
        spelt = (token_id for stop in sampling.stop for token_id in prompts.tokenizer.special_id(stop))
        self.endings = {*spelt, *sampling.stop_token_ids, *(() if sampling.ignore_eos else prompts.eos_ids)}


def _enforceable(form: ReplyForm, sampling: Sampling) -> ReplyForm | None:
    """None if the reply can hold nothing but text."""
    tools = {}
    for name, schema in form.tools.items():
        with located(f"the tool {name}"):
            # A tool's schema becomes part of a larger grammar, in which it has no address of its own.
            own = {key: value for key, value in schemas.checked(schema).items() if key not in ("$id", "$schema")}
            tools[name] = schemas.enforceable(own, strict=True)
    form = replace(form, tools=tools, is_held=sampling.has_grammar and not form.must_call)
    return form if form.syntaxes or form.edges(form.first) else None


class Generation(Request):
    """Chooses a token from each step's output, turns it into text, and knows when to end."""

    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        decoding: Decoding,
        *,
        choice: int = 0,
        echo: str | None = None,
        wants_tokens: bool = True,
    ) -> None:
        """`choice` tells apart continuations of one prompt with one seed.

        `echo` is the prompt's text, with which the first piece then starts, and its tokens are scored too.
        """
        super().__init__(prompt, wanted=len(prompt) - 1, adapter=decoding.adapter)
        self.emit: Emit = lambda event: None
        """Told of each token, and of a failure. Whoever runs the request sets it."""
        self.prompt_tokens, tokenizer = len(prompt), decoding.prompts.tokenizer
        self.sampling = sampling = decoding.sampling
        self.index, self._decoding, self._choice, self._wants_tokens = index, decoding, choice, wants_tokens
        self._seed = int.from_bytes(os.urandom(8)) if sampling.seed is None else sampling.seed
        self.most_tokens = min(decoding.prompts.context, len(prompt) + sampling.max_new_tokens)
        # A reply is a text of its own, so it lacks the space with which SentencePiece would join it on.
        turn = decoding.turn
        before = [] if turn and not turn.form.is_continued else prompt
        self._answer = Answer(tokenizer, before, sampling, decoding.form, turn.form.tools if turn else {})
        self._echo, self._has_sent = echo or "", False
        self._penalties: Penalties | None = None
        self._constraint: Constraint | None = None
        self._scorer = None if sampling.logprobs is None else Scorer(tokenizer, before, echo, sampling.logprobs)
        self._logprobs, self._logprobs_sent = list[Logprob](), 0
        if self._scorer and echo is not None:
            self.wanted = 0
            self._logprobs.append(self._scorer.score(prompt[0], None))
        self._is_plain = wants_tokens and not (self._scorer or has_penalties(sampling) or decoding.constraint)

    def draw(self, position: int) -> Draw | None:
        return self._draw(position) if self._is_plain else None

    def receive(self, output: Logits | int) -> None:
        position = self.wanted + 1
        try:
            if isinstance(output, int) or self._is_plain:
                self._take(sample(output, self._draw(position)))
            elif self._scorer and position < self.prompt_tokens:
                self._logprobs.append(self._scorer.score(self.token_ids[position], output))
            elif self._wants_tokens:
                self._take(self._choose(output, position))
            else:
                self._send(None, News(), "length")
        except TreadleError:
            raise
        except Exception as error:  # The engine would take any other error for its own, and end every answer.
            logging.getLogger("treadle").exception("an answer failed")
            raise TreadleError(f"the answer failed with {type(error).__name__}; see the log") from error

    def fail(self, error: TreadleError) -> None:
        super().fail(error)
        self.emit(error)

    def _draw(self, position: int, is_second: bool = False) -> Draw:
        sampling = self.sampling
        chance = (
            noise(self._seed, ~self._choice if is_second else self._choice, position) if sampling.temperature else 0.0
        )
        return Draw(sampling.temperature, sampling.top_k, sampling.top_p, chance, sampling.min_p)

    def _choose(self, logits: Logits, position: int) -> int:
        """A grammar's mask is computed only when it refuses the token that was drawn without it."""
        if position == self.prompt_tokens:  # Made late, so that a request in the queue holds no copy of a grammar.
            self._penalties = Penalties(self.sampling, self.token_ids) if has_penalties(self.sampling) else None
            self._constraint = self._decoding.constraint and self._decoding.constraint.copy()
        processed, penalties, constraint = logits, self._penalties, self._constraint
        if penalties:
            penalties.apply(processed := np.array(logits))
        token_id = sample(processed, self._draw(position))
        if constraint and token_id != NO_TOKEN and not constraint.allows(token_id):
            constraint.apply(processed := np.array(processed))
            token_id = sample(processed, self._draw(position, is_second=True))
        if token_id != NO_TOKEN:
            for processor in (penalties, constraint):
                if processor:
                    processor.accept(token_id)
            self._logprobs += [self._scorer.score(token_id, logits)] if self._scorer else []
        return token_id

    def _take(self, token_id: int) -> None:
        if token_id == NO_TOKEN:
            raise TreadleError(NOT_FINITE)
        answer, is_end = self._answer, token_id in self._decoding.endings
        is_last = is_end or len(self.token_ids) + 1 == self.most_tokens
        news = answer.push([] if is_end else [token_id], is_last)
        if is_end or answer.stop_string:
            self._send(token_id, news, "tool_calls" if answer.has_called else "stop")
        else:
            self._send(token_id, news, "length" if is_last else None)

    def _send(self, token_id: int | None, news: News, finish_reason: FinishReason | None) -> None:
        """The last token, which has a reason, is never run, and so stays out of `token_ids`."""
        text, self._has_sent, output = news.text if self._has_sent else self._echo + news.text, True, None
        new = [] if token_id is None else [token_id]
        if finish_reason:
            self._penalties = self._constraint = None
            whole = self._answer.whole()
            output = Output(
                text=self._echo + whole.pop("text"),
                token_ids=self.token_ids[self.prompt_tokens :] + new,
                finish_reason=finish_reason,
                prompt_tokens=self.prompt_tokens,
                cached_tokens=self.cached_tokens or 0,
                logprobs=self._logprobs if self._scorer else None,
                **whole,
            )
        else:
            self.token_ids += new
        scored, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        self.emit(Piece(self.index, text, output, token_id, scored, news.reasoning, tuple(news.tool_calls)))


class Scoring(Request):
    """Copies every position's logits into `logits`."""

    def __init__(self, token_ids: Sequence[int], logits: Logits, adapter: int = 0) -> None:
        super().__init__(token_ids, wanted=0, adapter=adapter)
        self._logits = logits

    def receive(self, output: Logits | int) -> None:
        self._logits[self.wanted] = output
