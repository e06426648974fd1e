"""Guesses at a request's next tokens. The model checks them all in one step, so they change only the speed."""

import abc
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from treadle.engine.request import Request
from treadle.engine.sampler import try_sample
from treadle.step import Draw, RunStep, Step

_GREEDY = Draw(0.0, 0, 1.0, 0.0)


class Progress(NamedTuple):
    """What a step did for one request: it cached the positions from `start` to `request.computed`."""

    request: Request
    start: int
    room: int
    """How many drafts it can take, with pages set aside."""


class Drafter(abc.ABC):
    def __init__(self, next_n: int) -> None:
        self.next_n = next_n

    @abc.abstractmethod
    def draft(self, batch: Sequence[Progress]) -> None:
        """Fills each request's empty `drafts`. Called after every step, with the requests in order of replica."""


class Lookup(Drafter):
    """Finds the last tokens earlier in the sequence, and drafts what followed them there.

    A draft that fails has cost a row, so a short match, which is often chance, earns few drafts or none.
    """

    _KEY_TOKENS = 4

    def __init__(self, next_n: int) -> None:
        super().__init__(next_n)
        self._indexes: weakref.WeakKeyDictionary[Request, tuple[int, dict[tuple[int, ...], int]]]
        self._indexes = weakref.WeakKeyDictionary()

    def draft(self, batch: Sequence[Progress]) -> None:
        for request, _, room in batch:
            if not room:
                continue
            tokens, size = request.token_ids, self._KEY_TOKENS
            indexed, ends = self._indexes.get(request) or (size, {})
            ends.update((tuple(tokens[end - size : end]), end) for end in range(indexed, len(tokens)))
            self._indexes[request] = max(indexed, len(tokens)), ends
            if (end := ends.get(tuple(tokens[-size:]))) is None:
                continue
            count = 1
            while count < room and size + count <= end and tokens[end - size - count] == tokens[-size - count]:
                count += 1
            # Past the end of the sequence, the repeat goes on.
            request.drafts = [tokens[end + ahead % (len(tokens) - end)] for ahead in range(count)]


class ModelDrafter(Drafter):
    """A smaller model, or an MTP layer. Its cache has the same pages as the model's, so it follows every step."""

    def __init__(self, next_n: int, run_step: RunStep, *, replicas: int, is_mtp: bool, vocabulary: int) -> None:
        """`vocabulary` is what both models know. An MTP layer is given, at each position, the token after it."""
        super().__init__(next_n)
        self._run_step, self._replicas, self._shift, self._vocabulary = run_step, replicas, int(is_mtp), vocabulary

    def draft(self, batch: Sequence[Progress]) -> None:
        shift, spans = self._shift, []
        for request, start, room in batch:
            end = request.computed + (room > 0 and not shift)
            # A request that has ended has no next token, and any will do.
            spans.append((request, start, [*request.token_ids[start + shift : end + shift], 0][: end - start], room))
        while spans:
            step = Step(replica_tokens=[0] * self._replicas)
            step.draws = draws = []
            for request, start, tokens, room in spans:
                known = [token if token < self._vocabulary else 0 for token in tokens]
                step.append(request.replica, known, start, request.pages, outputs=int(room > 0))
                if room:
                    # With the noise that the model will draw with, a draft agrees more often.
                    draws.append(request.draw(len(request.token_ids) + len(request.drafts)) or _GREEDY)
            results, wanting, spans = self._run_step(step), [span for span in spans if span[-1]], []
            for (request, start, tokens, room), result, draw in zip(wanting, results, draws, strict=True):
                token = try_sample(result, draw) if result.ndim else int(result)
                if 0 <= token < self._vocabulary:
                    request.drafts.append(token)
                    spans += [(request, start + len(tokens), [token], room - 1)] * (room > 1)
