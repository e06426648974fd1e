"""One step on many ranks. Rank 0 leads: it alone has the engine, and the others run the steps that it announces."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from treadle.backends.step import Chunk, Draw, Result, RunStep, Step
from treadle.config.plan import Plan
from treadle.distributed.micro_batches import MicroBatches
from treadle.distributed.ranks import Ranks
from treadle.engine.sampling.sampler import sample
from treadle_common.errors import TreadleError


class Executor:
    def __init__(
        self,
        ranks: Ranks,
        plan: Plan,
        programs: Mapping[str, Sequence[RunStep]],
        micro_batches: MicroBatches,
        vocabulary: int,
        idle: Chunk | None,
    ) -> None:
        """A program that is given twice runs prefill as two micro-batches.

        If replicas exchange rows, one with no tokens must still run, and runs `idle`.
        """
        self.ranks, self._programs, self._micro_batches = ranks, programs, micro_batches
        self._vocabulary, self._idle = vocabulary, idle
        self._speakers = range(0, plan.world_size, plan.attn_tp_size)
        self._replica = ranks.rank // plan.attn_tp_size
        self.is_in_step = False
        """Stays set if a step is cut short, after which the ranks no longer agree on what comes next."""

    def lead(self, program: str, step: Step) -> Result:
        """With the program bound, a `RunStep` for rank 0."""
        self.tell("step", program, step.chunks)
        self.is_in_step = True
        parts = self._by_replica(step.chunks)
        outputs = [self._run(program, parts)]
        for part, speaker in zip(parts[1:], self._speakers[1:], strict=True):
            outputs.append(self._empty(part))
            for array in filter(len, outputs[-1]):
                self.ranks.receive(torch.from_numpy(array), speaker)
        self.is_in_step = False
        tokens, logits = map(np.concatenate, zip(*outputs, strict=True))
        drawn = (place for place, draw in enumerate(step.draws) if draw)
        return Result(logits, dict(zip(drawn, tokens.tolist(), strict=True)))

    def tell(self, *message: Any) -> None:
        if self.is_in_step:
            raise TreadleError("an earlier step was cut short, so the ranks are out of step; start them again")
        self.ranks.announce(message)

    def follow(self) -> list[Any]:
        """Runs rank 0's steps until it tells anything else, and returns that."""
        while (message := self.ranks.announce())[0] == "step":
            chunks = (Chunk(*chunk) for chunk in message[2])
            parts = self._by_replica(
                [each._replace(draws=[draw and Draw(*draw) for draw in each.draws]) for each in chunks]
            )
            for array in filter(len, self._run(message[1], parts)):
                if self.ranks.rank in self._speakers:
                    self.ranks.send_to_first(torch.from_numpy(array))
        return list(message)

    def _by_replica(self, chunks: Sequence[Chunk]) -> list[Step]:
        return [Step([chunk for chunk in chunks if chunk.replica == replica]) for replica in range(len(self._speakers))]

    def _run(self, program: str, parts: Sequence[Step]) -> Sequence[Any]:
        """The tokens of the rows that have draws, and the logits of the others."""
        own, lanes = parts[self._replica], self._programs[program]
        # Only a step with a prompt, and more than one request, is worth halving.
        if len(lanes) == 1 or not any(len(part.draws) < len(part.token_ids) and part.chunks[1:] for part in parts):
            return self._run_one(lanes[0], own)
        cut = min(range(len(own.bounds)), key=lambda index: abs(2 * own.bounds[index] - len(own.token_ids)))
        halves = zip(lanes, (Step(own.chunks[:cut]), Step(own.chunks[cut:])), strict=True)
        results = self._micro_batches.run(*(functools.partial(self._run_one, *half) for half in halves))
        return [*map(np.concatenate, zip(*results, strict=True))]

    def _run_one(self, run_step: RunStep, step: Step) -> Sequence[Any]:
        tokens, logits = self._empty(step)
        if step.chunks:
            rows = list(zip(run_step(step).rows(), step.draws, strict=True))
            if self.ranks.rank in self._speakers:
                # Where a token is all that is wanted, each replica draws its own, and no logits travel.
                tokens[:] = [sample(row, draw) for row, draw in rows if draw]
                for out, row in zip(logits, (row for row, draw in rows if not draw), strict=True):
                    out[:] = row
        elif self._idle:
            run_step(Step([self._idle]))
        return tokens, logits

    def _empty(self, step: Step) -> Sequence[Any]:
        undrawn = step.draws.count(None)
        return np.empty(len(step.draws) - undrawn, np.int64), np.empty((undrawn, self._vocabulary), np.float32)
