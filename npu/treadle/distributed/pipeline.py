"""`pp_size`: each stage of ranks holds consecutive layers, and hands the hidden state on to the next."""

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from treadle.backends.interface import AnyBackend
from treadle.backends.operands import Batch, Rows, RowsSpec
from treadle.backends.step import Step
from treadle.distributed.group import Group
from treadle.distributed.micro_batches import LEAST_TOKENS
from treadle_common.errors import UserError

_PASSES_A_STAGE = 4


def stage_layers(count: int, tied: Set[int], stages: int, stage: int) -> slice:
    """A stage's share of `count` layers, as even as it can be when none of `tied` may begin a stage."""
    free, cuts = [index for index in range(1, count) if index not in tied], [0]
    if len(free) < stages - 1:
        why = "some of which read what an earlier one left, " * bool(tied)
        raise UserError(f"this model has {count} layers, {why}so pp_size must be at most {len(free) + 1}, not {stages}")
    for index in range(1, stages):
        possible = [each for each in free[: len(free) - (stages - 1 - index)] if each > cuts[-1]]
        cuts.append(min((abs(each * stages - index * count), each) for each in possible)[1])
    return slice(*[*cuts, count][stage : stage + 2])


def passes(steps: Sequence[Step], stages: int) -> int:
    """How many micro-batches to cut the replicas' steps into, so that all stages work at once."""
    most = max(len(step.token_ids) for step in steps) // LEAST_TOKENS
    return max(min(most, _PASSES_A_STAGE * stages), 1) if stages > 1 else 1


class Pipeline:
    def __init__(self, stages: Group, backend: AnyBackend, dtype: torch.dtype) -> None:
        """`stages` has this rank's counterpart in each."""
        self._stages, self._backend, self._dtype = stages, backend, dtype

    def receive(self, batch: Batch, width: int) -> Rows:
        def receive() -> list[Tensor]:
            hidden = torch.empty(len(batch.step.token_ids), width, dtype=self._dtype, device=self._backend.device)
            self._stages.receive(hidden, self._stages.index - 1)
            return [hidden]

        return self._backend.apply(receive, [], [RowsSpec(self._backend.limits.tokens, width)])[0]

    def send(self, hidden: Rows) -> None:
        def send(rows: Tensor) -> list[Tensor]:
            self._stages.send(rows.to(self._dtype).contiguous(), self._stages.index + 1)
            return []

        self._backend.apply(send, [hidden], [])
