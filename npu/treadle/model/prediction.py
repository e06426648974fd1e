"""Carries hidden states from the model's step to the steps of its MTP layer."""

from collections.abc import Iterable

import torch

from treadle.backends.interface import AnyBackend
from treadle.backends.step import PAGE_SIZE, Result, RunStep, Step
from treadle.model.decoder import Decoder


class Prediction:
    """States are kept by the place in the cache of the token that will read them, which is one request's alone."""

    def __init__(self, decoder: Decoder, backend: AnyBackend) -> None:
        self._decoder, self._backend = decoder, backend
        self._states: dict[tuple[int, int], torch.Tensor] = {}
        self._are_spent = False

    def model(self) -> RunStep:
        """The model, which also keeps each token's state."""
        slots: list[tuple[int, int]] = []
        run_step = self._backend.prepare(lambda batch: self._decoder.forward(batch, lambda x: self._keep(slots, x)))

        def run(step: Step) -> Result:
            if self._are_spent:
                self._states, self._are_spent = {}, False
            slots[:] = _places(step, range(len(step.token_ids)))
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

        def run(step: Step) -> Result:
            self._are_spent = True
            read[:] = _places(step, range(len(step.token_ids)))
            written[:] = _places(step, step.output_rows, ahead=1)
            return run_step(step)

        return run

    def _keep(self, slots: list[tuple[int, int]], states: torch.Tensor) -> None:
        self._states.update(zip(slots, states.clone(), strict=False))


def _places(step: Step, rows: Iterable[int], ahead: int = 0) -> list[tuple[int, int]]:
    starts, pages = step.table(0)
    positions = ((row, *divmod(step.positions[row] + ahead, PAGE_SIZE)) for row in rows)
    return [(pages[starts[row] + page], offset) for row, page, offset in positions]
