"""`LLM`'s calls when every rank makes them: each gets the answers to its own prompts, and equal calls run once."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from treadle.crew import Crew
from treadle.outputs import Output, Piece
from treadle.parallel.ranks import describe_error, restore_error
from treadle.settings import Sampling
from treadle_common.errors import TreadleError, UserError

Job = list[tuple[list[int], Sampling]]
RunJob = Callable[[Job], Generator[list[Piece], None, None]]


class JointCalls:
    def __init__(self, crew: Crew) -> None:
        self._crew, self._ranks = crew, crew.ranks
        self._busy = threading.Lock()

    def stream(self, own_job: Callable[[], Job], run: RunJob) -> Generator[Piece, None, None]:
        with self._call(lambda: [(ids, vars(sampling)) for ids, sampling in own_job()]) as (jobs, own):
            first, count = sum(map(len, jobs[:own])), len(jobs[own])
            joined = [(ids, Sampling(**sampling)) for job in jobs for ids, sampling in job]
            steps = self._follow_stream() if self._ranks.rank else self._lead_stream(run(joined))
            try:
                for pieces in steps:
                    for piece in pieces:
                        if 0 <= piece.index - first < count:
                            yield dataclasses.replace(piece, index=piece.index - first)
            except GeneratorExit:
                # The others still need this rank, unless it leads and they have only its own prompts.
                if self._ranks.rank or len(jobs) > 1:
                    for _ in steps:
                        pass
            finally:
                steps.close()

    def logits(
        self,
        own_ids: Callable[[], list[int]],
        score: Callable[[list[int]], torch.Tensor],
        room_for: Callable[[list[int]], torch.Tensor],
    ) -> torch.Tensor:
        with self._call(own_ids) as (prompts, own):
            results = []
            for token_ids in prompts:
                if self._ranks.rank:
                    self._end(self._crew.follow())
                    results.append(room_for(token_ids))
                else:
                    with self._leading():
                        results.append(score(token_ids))
                self._ranks.broadcast(results[-1])
            return results[own]

    @contextlib.contextmanager
    def _call(self, arguments: Callable[[], Any]) -> Iterator[tuple[list[Any], int]]:
        """The different arguments that the ranks have, and which of them is this rank's."""
        if not self._busy.acquire(blocking=False):
            raise UserError("with several ranks an LLM takes one call at a time; finish or close the open stream")
        try:
            with self._ranks.together():
                own = arguments()
            everyone = self._ranks.pool(own)
            distinct = [each for rank, each in enumerate(everyone) if everyone.index(each) == rank]
            yield distinct, distinct.index(everyone[self._ranks.rank])
        finally:
            self._busy.release()

    def _lead_stream(self, steps: Generator[list[Piece], None, None]) -> Generator[list[Piece], None, None]:
        with self._leading(), contextlib.closing(steps):
            for pieces in filter(None, steps):
                self._crew.tell("pieces", [dataclasses.asdict(piece) for piece in pieces])
                yield pieces

    def _follow_stream(self) -> Generator[list[Piece], None, None]:
        while (message := self._crew.follow())[0] == "pieces":
            yield [Piece(**each | {"output": each["output"] and Output(**each["output"])}) for each in message[1]]
        self._end(message)

    @contextlib.contextmanager
    def _leading(self) -> Iterator[None]:
        problem = None
        try:
            yield
        except TreadleError as error:
            problem = describe_error(error)
            raise
        finally:
            if not self._crew.is_in_step:
                self._crew.tell("end", problem)

    def _end(self, message: list[Any]) -> None:
        if message[1]:
            raise restore_error(message[1])
