"""One choice of one HTTP request, as the engine sees it."""

import logging
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from treadle.engine.sampler import sample
from treadle.outputs import FinishReason
from treadle.prompts import Prompts
from treadle.requests import Continuation
from treadle.server.logprobs import Score, Scorer
from treadle.server.steering import Steering
from treadle.settings import Sampling
from treadle.step import Draw, Logits
from treadle_common.errors import TreadleError

_log = logging.getLogger("treadle")


class Delta(NamedTuple):
    """One new token. A choice's first delta also carries the prompt's text and scores, if it is echoed."""

    choice: int
    token_id: int | None
    """None if no token was asked for."""
    text: str
    finish_reason: FinishReason | None
    scores: Sequence[Score]


@dataclass(frozen=True, kw_only=True)
class Question:
    """A prompt and how to continue it, which its `n` answers share."""

    prompt: list[int]
    echo: str | None
    sampling: Sampling
    wants_tokens: bool
    endings: Set[int]
    top_logprobs: int | None
    steering: Callable[[Sequence[int]], Steering] | None


class Answer(Continuation):
    """Appends itself and a `Delta` to `outbox` for each token."""

    def __init__(self, index: int, choice: int, question: Question, prompts: Prompts, outbox: "Outbox") -> None:
        super().__init__(
            question.prompt,
            question.sampling,
            context=prompts.context,
            endings=question.endings,
            tokenizer=prompts.tokenizer,
            choice=choice,
        )
        self._index, self._question, self._outbox = index, question, outbox
        self._echo = question.echo or ""
        self._steering: Steering | None = None
        self._scorer: Scorer | None = None
        self._scores: list[Score] = []
        if question.top_logprobs is not None:
            self._scorer = Scorer(prompts.tokenizer, question.prompt, question.echo, question.top_logprobs)
            if question.echo is not None:
                self.wanted = 0
                self._scores.append(self._scorer.score(question.prompt[0], None))
        self._next_position = self.wanted + 1
        self._is_plain = question.wants_tokens and not (self._scorer or question.steering)

    def draw(self, position: int) -> Draw | None:
        return self._draw(position) if self._is_plain else None

    def receive(self, logits: Logits) -> None:
        try:
            if self._is_plain:
                super().receive(logits)
            else:
                for row in logits:
                    self._receive_row(row)
        except TreadleError:
            raise
        except Exception as error:  # The engine would take any other error for its own, and end every answer.
            _log.exception("an answer failed")
            raise TreadleError(f"the answer failed with {type(error).__name__}; see the server's log") from error

    def _receive_row(self, logits: Logits) -> None:
        question, position = self._question, self._next_position
        self._next_position += 1
        if self._scorer and position < self.prompt_tokens:
            self._scores.append(self._scorer.score(self.token_ids[position], logits))
            return
        if not question.wants_tokens:
            self._emit(None, "", "length")
            return
        # Made late, so that an answer in the queue holds no copy of a grammar.
        if question.steering and not self._steering:
            self._steering = question.steering(question.prompt)
        token_id = sample(self._steering.apply(logits) if self._steering else logits, self._draw(position))
        if self._steering:
            self._steering.accept(token_id)
        if self._scorer:
            self._scores.append(self._scorer.score(token_id, logits))
        self.receive_token(token_id)

    def _emit(self, token_id: int | None, text: str, finish_reason: FinishReason | None) -> None:
        self._outbox.append((self, Delta(self._index, token_id, self._echo + text, finish_reason, self._scores)))
        self._echo, self._scores = "", []
        if finish_reason:
            self._steering = None


Outbox = list[tuple[Answer, Delta]]
