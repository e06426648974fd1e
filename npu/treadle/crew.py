"""One step on many ranks. Rank 0 leads: it alone has the engine, and the others run the steps that it announces."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from treadle.engine.sampler import try_sample
from treadle.parallel.plan import Plan
from treadle.parallel.ranks import Ranks
from treadle.parallel.relay import Relay
from treadle.step import Draw, RunStep, Step
from treadle_common.errors import TreadleError

Results = npt.NDArray[Any]
"""Tokens if the step has draws, and else logits."""


class Crew:
    def __init__(
        self,
        ranks: Ranks,
        plan: Plan,
        programs: Mapping[str, Sequence[RunStep]],
        relay: Relay,
        *,
        vocabulary: int,
        spare_page: int,
        in_lockstep: bool,
    ) -> None:
        """A program that is given twice runs prefill as two micro-batches.

        `in_lockstep` says that replicas exchange rows, so one with no tokens must still run: on `spare_page`.
        """
        self.ranks = ranks
        self._programs, self._relay, self._in_lockstep = programs, relay, in_lockstep
        self._vocabulary, self._spare_page = vocabulary, spare_page
        self._speakers = range(0, plan.world_size, plan.attn_tp_size)
        self._replica = ranks.rank // plan.attn_tp_size
        self.is_in_step = False
        """Stays set if a step is cut short, after which the ranks no longer agree on what comes next."""

    def lead(self, program: str, step: Step) -> Results:
        """With the program bound, a `RunStep` for rank 0."""
        self.tell("step", program, vars(step))
        self.is_in_step = True
        parts = step.by_replica()
        results = [self._run(program, parts)]
        for part, speaker in zip(parts[1:], self._speakers[1:], strict=True):
            results.append(self._room_for(part))
            if part.output_rows:
                self.ranks.receive(torch.from_numpy(results[-1]), speaker)
        self.is_in_step = False
        return np.concatenate(results)

    def tell(self, *message: Any) -> None:
        if self.is_in_step:
            raise TreadleError("an earlier step was cut short, so the ranks are out of step; start them again")
        self.ranks.announce(message)

    def follow(self) -> list[Any]:
        """Runs rank 0's steps until it tells anything else, and returns that."""
        while (message := self.ranks.announce())[0] == "step":
            step = Step(**message[2])
            step.draws = step.draws and [Draw(*draw) for draw in step.draws]
            result = self._run(message[1], step.by_replica())
            if len(result) and self.ranks.rank in self._speakers:
                self.ranks.send_to_first(torch.from_numpy(result))
        return list(message)

    def _run(self, program: str, parts: Sequence[Step]) -> Results:
        own, lanes = parts[self._replica], self._programs[program]
        if len(lanes) == 1 or not any(_is_worth_halving(part) for part in parts):
            return self._run_one(lanes[0], own)
        first, second = (functools.partial(self._run_one, *each) for each in zip(lanes, _halves(own), strict=True))
        return np.concatenate(self._relay.run(first, second))

    def _run_one(self, run_step: RunStep, step: Step) -> Results:
        result = self._room_for(step)
        if step.token_ids:
            given: Any = run_step(step)
            if len(result) and self.ranks.rank in self._speakers:
                # Where a token is all that is wanted, each replica draws its own, and no logits travel.
                result[:] = [*map(try_sample, given, step.draws)] if step.draws and given.ndim == 2 else given
        elif self._in_lockstep:
            run_step(Step([0], [0], [0], [self._spare_page]))
        return result

    def _room_for(self, step: Step) -> Results:
        rows = len(step.output_rows)
        return np.empty((rows, self._vocabulary), np.float32) if step.draws is None else np.empty(rows, np.int64)


def _is_worth_halving(step: Step) -> bool:
    """Whether it has a prompt, and more than one request."""
    return len(step.output_rows) < len(step.token_ids) and step.table_starts[0] != step.table_starts[-1]


def _halves(step: Step) -> tuple[Step, Step]:
    """Cut between the two requests that lie nearest to the middle."""
    tokens = len(step.token_ids)
    cut = min((rows.stop for rows in step.sequence_rows()), key=lambda end: abs(2 * end - tokens), default=0)
    return step.part(0, cut), step.part(cut, tokens)
