"""What is asked of the engine: a continuation, and a sequence's logits."""

import abc
import collections
import os
from collections.abc import Sequence, Set

from treadle.engine.request import Request
from treadle.engine.sampler import noise, sample
from treadle.outputs import FinishReason, Output, Piece
from treadle.settings import Sampling
from treadle.step import Draw, Logits
from treadle.text.stream import TextStream
from treadle.text.tokenizer import Tokenizer


def ending_ids(sampling: Sampling, eos_ids: Set[int], tokenizer: Tokenizer) -> Set[int]:
    """The tokens at which an answer ends."""
    # A special token has no text in which a stop string could be found, so one that spells it stops at the token.
    spelt = (tokenizer.encode(stop, add_special_tokens=False) for stop in sampling.stop)
    stop_ids = {ids[0] for ids in spelt if len(ids) == 1 and not tokenizer.decode(ids)}
    return stop_ids if sampling.ignore_eos else stop_ids | set(eos_ids)


class Continuation(Request):
    """Samples a token from each step's logits, turns it into text, and knows when to end.

    `choice` tells apart several continuations of one prompt with one seed.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        context: int,
        endings: Set[int],
        tokenizer: Tokenizer,
        choice: int = 0,
    ) -> None:
        super().__init__(prompt, wanted=len(prompt) - 1)
        self.prompt_tokens = len(prompt)
        self._sampling = sampling
        self._seed = int.from_bytes(os.urandom(8)) if sampling.seed is None else sampling.seed
        self._choice = choice
        self._most_tokens = min(context, len(prompt) + sampling.max_new_tokens)
        self._endings = endings
        self._stream = TextStream(tokenizer, prompt, sampling.stop)

    def draw(self, position: int) -> Draw | None:
        return self._draw(position)

    def receive(self, logits: Logits) -> None:
        self.receive_token(sample(logits[0], self._draw(len(self.token_ids))))

    def receive_token(self, token_id: int) -> None:
        is_eos = token_id in self._endings
        is_last = is_eos or len(self.token_ids) + 1 == self._most_tokens
        text = self._stream.push([] if is_eos else [token_id], is_last)
        if is_eos or self._stream.stopped:
            self._emit(token_id, text, "stop")
        elif is_last:
            self._emit(token_id, text, "length")
        else:
            self.token_ids.append(token_id)
            self._emit(token_id, text, None)

    def _draw(self, position: int) -> Draw:
        sampling = self._sampling
        chance = noise(self._seed, self._choice, position) if sampling.temperature else 0.0
        return Draw(sampling.temperature, sampling.top_k, sampling.top_p, chance)

    @abc.abstractmethod
    def _emit(self, token_id: int, text: str, finish_reason: FinishReason | None) -> None:
        """Passes on a new token. The last one, which has a reason, is not in `token_ids`."""


class Generation(Continuation):
    """Appends a `Piece` to `pieces` for each token."""

    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        context: int,
        eos_ids: Set[int],
        tokenizer: Tokenizer,
        pieces: collections.deque[Piece],
    ) -> None:
        endings = ending_ids(sampling, eos_ids, tokenizer)
        super().__init__(prompt, sampling, context=context, endings=endings, tokenizer=tokenizer)
        self._index = index
        self._texts: list[str] = []
        self._pieces = pieces

    def _emit(self, token_id: int, text: str, finish_reason: FinishReason | None) -> None:
        self._texts.append(text)
        output = None
        if finish_reason:
            new_ids = [*self.token_ids[self.prompt_tokens :], token_id]
            output = Output("".join(self._texts), new_ids, finish_reason, self.prompt_tokens)
        self._pieces.append(Piece(self._index, text, output))


class Scoring(Request):
    """Copies every position's logits into `logits`."""

    def __init__(self, token_ids: Sequence[int], logits: Logits) -> None:
        super().__init__(token_ids, wanted=0)
        self._logits = logits

    def receive(self, logits: Logits) -> None:
        self._logits[self.wanted : self.wanted + len(logits)] = logits
