"""One step on many ranks. Rank 0 leads: it alone has the engine, and the others run the steps that it announces."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from treadle.backends.step import Chunk, Draw, Limits, Recurrent, Result, RunStep, Step
from treadle.distributed.micro_batches import LEAST_TOKENS, cut
from treadle.distributed.peers import Peers
from treadle.distributed.pipeline import passes
from treadle.distributed.plan import head_ranks
from treadle.distributed.ranks import Ranks
from treadle.engine.sampling.sampler import sample
from treadle_common.errors import TreadleError

Outputs = Sequence[Any]
"""Two arrays: the tokens of the rows that have draws, and the logits of the others."""


class Executor:
    def __init__(
        self,
        ranks: Ranks,
        peers: Peers,
        programs: Mapping[str, Sequence[RunStep]],
        limits: Limits,
        vocabulary: int,
        in_lockstep: bool,
    ) -> None:
        """A program that is given twice runs steps as two micro-batches, and one that is not given is other ranks'.

        Replicas that exchange rows are `in_lockstep`: one with no tokens must still run.
        """
        self.ranks, self._peers, self._programs, self._vocabulary = ranks, peers, programs, vocabulary
        self._idle = limits.padding() if in_lockstep else None
        self._may_cut_chunks = Recurrent() not in limits.blocks
        plan = peers.plan
        self._has_head, self._speakers = ranks.rank in head_ranks(plan), head_ranks(plan)[:: plan.replica_size]
        self._replica = ranks.rank % plan.module_ranks // plan.replica_size
        self.is_in_step = False
        """Stays set if a step is cut short, after which the ranks no longer agree on what comes next."""

    def lead(self, program: str, step: Step) -> Result:
        """With the program bound, a `RunStep` for rank 0."""
        self.tell("step", program, step.chunks)
        self.is_in_step = True
        chunks, own = self._run(program, step.chunks)
        tokens, logits = outputs = self._empty(step)
        for kind, (array, is_drawn) in enumerate(zip(outputs, (True, False), strict=True)):
            replicas = np.array([each.replica for each in chunks for draw in each.draws if bool(draw) == is_drawn], int)
            for replica in np.unique(replicas):
                rows = replicas == replica
                if speaker := self._speakers[replica]:
                    part = np.empty((rows.sum(), *array.shape[1:]), array.dtype)
                    self.ranks.receive(torch.from_numpy(part), speaker)
                array[rows] = part if speaker else own[kind]
        self.is_in_step = False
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
            _, outputs = self._run(
                message[1], [each._replace(draws=[draw and Draw(*draw) for draw in each.draws]) for each in chunks]
            )
            for array in filter(len, outputs):
                self.ranks.send_to_first(torch.from_numpy(array))
        return list(message)

    def _run(self, program: str, chunks: Sequence[Chunk]) -> tuple[Sequence[Chunk], Outputs]:
        """Every replica's chunks, as they ran, and the outputs that this rank speaks for."""
        shared_cache, lanes = self._peers.shared_cache, self._programs.get(program, ())
        if shared_cache:
            chunks = shared_cache.rewrite(chunks, is_draft=program != "model")
        parts = [Step([each for each in chunks if each.replica == at]) for at in range(len(self._speakers))]
        if not lanes:
            return chunks, self._empty(Step())
        may_cut = program == "model" and (not shared_cache or shared_cache.may_cut)
        own, count = parts[self._replica], passes(parts, self._peers.plan.pp_size) if may_cut else 1
        if count == 1 and may_cut and len(lanes) > 1 and any(map(self._is_worth_halving, parts)):
            halves = zip(lanes, cut(own, 2, self._may_cut_chunks and self._peers.plan.enable_afd), strict=True)
            results = self._peers.micro_batches.run(*(functools.partial(self._run_one, *half) for half in halves))
        else:
            results = [self._run_one(lanes[0], each) for each in cut(own, count, self._may_cut_chunks)]
        return chunks, [*map(np.concatenate, zip(*results, strict=True))] if results[1:] else results[0]

    def _is_worth_halving(self, step: Step) -> bool:
        if self._peers.plan.enable_afd:  # Or half of the ranks would always wait.
            return len(step.chunks) > 1 or (self._may_cut_chunks and len(step.token_ids) >= 2 * LEAST_TOKENS)
        return len(step.chunks) > 1 and len(step.draws) < len(step.token_ids)  # Only if it has a prompt.

    def _run_one(self, run_step: RunStep, step: Step) -> Outputs:
        if not self._has_head:
            step = Step([chunk._replace(draws=()) for chunk in step.chunks])
        if not step.chunks and self._idle:
            run_step(Step([self._idle]))
        rows = list(zip(run_step(step).rows(), step.draws, strict=True)) if step.chunks else []
        if self.ranks.rank not in self._speakers:
            return self._empty(Step())
        tokens, logits = self._empty(step)
        # Where a token is all that is wanted, each replica draws its own, and no logits travel.
        tokens[:] = [sample(row, draw) for row, draw in rows if draw]
        for out, row in zip(logits, (row for row, draw in rows if not draw), strict=True):
            out[:] = row
        return tokens, logits

    def _empty(self, step: Step) -> Outputs:
        undrawn = step.draws.count(None)
        return np.empty(len(step.draws) - undrawn, np.int64), np.empty((undrawn, self._vocabulary), np.float32)
