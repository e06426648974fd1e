"""The two things that `LLM` asks of the engine: a continuation, and a sequence's logits."""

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


class Generation(Request):
    """Samples a token from each step's logits, and appends a `Piece` to `pieces`."""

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
        super().__init__(prompt, wanted=len(prompt) - 1)
        self._index = index
        self._prompt_tokens = len(prompt)
        self._sampling = sampling
        self._seed = int.from_bytes(os.urandom(8)) if sampling.seed is None else sampling.seed
        self._most_tokens = min(context, len(prompt) + sampling.max_new_tokens)
        # A special token has no text in which a stop string could be found, so one that spells it stops at the token.
        spelt = (tokenizer.encode(stop, add_special_tokens=False) for stop in sampling.stop)
        self._eos_ids = {ids[0] for ids in spelt if len(ids) == 1 and not tokenizer.decode(ids)}
        self._eos_ids.update(() if sampling.ignore_eos else eos_ids)
        self._stream = TextStream(tokenizer, prompt, sampling.stop)
        self._texts: list[str] = []
        self._pieces = pieces

    def draw(self, position: int) -> Draw:
        sampling = self._sampling
        chance = noise(self._seed, 0, position) if sampling.temperature else 0.0
        return Draw(sampling.temperature, sampling.top_k, sampling.top_p, chance)

    def receive(self, logits: Logits) -> None:
        self.receive_token(sample(logits[0], self.draw(len(self.token_ids))))

    def receive_token(self, token_id: int) -> None:
        position = len(self.token_ids)
        is_eos = token_id in self._eos_ids
        is_last = is_eos or position + 1 == self._most_tokens
        text = self._stream.push([] if is_eos else [token_id], is_last)
        self._texts.append(text)
        output = None
        if is_last or self._stream.stopped:
            reason: FinishReason = "stop" if is_eos or self._stream.stopped else "length"
            new_ids = [*self.token_ids[self._prompt_tokens :], token_id]
            output = Output("".join(self._texts), new_ids, reason, self._prompt_tokens)
        else:
            self.token_ids.append(token_id)
        self._pieces.append(Piece(self._index, text, output))


class Scoring(Request):
    """Copies every position's logits into `logits`."""

    def __init__(self, token_ids: Sequence[int], logits: Logits) -> None:
        super().__init__(token_ids, wanted=0)
        self._logits = logits

    def receive(self, logits: Logits) -> None:
        self._logits[self.wanted : self.wanted + len(logits)] = logits
