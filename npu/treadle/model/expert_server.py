"""What a rank that holds only experts runs in the decoder's place."""

import functools
from collections.abc import Sequence

import torch

from treadle.backends.operands import Batch, Rows, RowsSpec
from treadle.model.layers.kind import Builder, Forward, Update
from treadle.model.spec import Layer


class ExpertServer:
    def __init__(self, layers: Sequence[Layer], builder: Builder) -> None:
        self._backend, self._partners = builder.backend, builder.partners
        self._mixtures = [each.feed_forward.build(builder) for each in layers if each.feed_forward.expert_weights()]

    def forward(self, batch: Batch) -> Rows:
        """It has its partner's tokens, and is asked for no output."""
        for mixture in self._mixtures:
            self._partners.answer(functools.partial(_alone, mixture, Forward(batch, [])))
        return self._backend.apply(lambda: [torch.empty(0, 1, device=self._backend.device)], [], [RowsSpec(1, 1)])[0]


def _alone(mixture: Update, forward: Forward, x: Rows) -> Rows:
    return mixture(forward, x, None)
