"""Carries hidden states from the model's step to the steps of its MTP layer."""

import torch

from treadle.backends.interface import Backend
from treadle.models.decoder import Decoder
from treadle.step import PAGE_SIZE, Logits, RunStep, Step, Tokens


class Prediction:
    """States are kept by the cache slot of the position that will read them, which names one token of one request."""

    def __init__(self, decoder: Decoder, backend: Backend) -> None:
        self._decoder, self._backend = decoder, backend
        self._states: dict[tuple[int, int], torch.Tensor] = {}
        self._are_spent = False

    def model(self) -> RunStep:
        """The model, which also keeps each token's state."""
        slots: list[tuple[int, int]] = []
        run_step = self._backend.prepare(lambda batch: self._decoder.forward(batch, lambda x: self._keep(slots, x)))

        def run(step: Step) -> Logits | Tokens:
            if self._are_spent:
                self._states, self._are_spent = {}, False
            slots[:] = (_slot(step, row) for row in range(len(step.token_ids)))
            return run_step(step)

        return run

    def layer(self) -> RunStep:
        """The MTP layer, whose own state at an output row serves the next position."""
        read: list[tuple[int, int]] = []
        written: list[tuple[int, int]] = []

        def states() -> torch.Tensor:
            stand_in = next(iter(self._states.values()))  # For a replica that runs only to keep the others company.
            return torch.stack([self._states.get(slot, stand_in) for slot in read])

        run_step = self._backend.prepare(
            lambda batch: self._decoder.predict(batch, states, lambda x: self._keep(written, x))
        )

        def run(step: Step) -> Logits | Tokens:
            self._are_spent = True
            read[:] = (_slot(step, row) for row in range(len(step.token_ids)))
            written[:] = (_slot(step, row, ahead=1) for row in step.output_rows)
            return run_step(step)

        return run

    def _keep(self, slots: list[tuple[int, int]], states: torch.Tensor) -> None:
        self._states.update(zip(slots, states.clone(), strict=False))


def _slot(step: Step, row: int, ahead: int = 0) -> tuple[int, int]:
    page, offset = divmod(step.positions[row] + ahead, PAGE_SIZE)
    return step.page_tables[step.table_starts[row] + page], offset
