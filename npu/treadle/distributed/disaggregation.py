"""`enable_afd`: each rank that holds attention has a partner among those that hold the experts.

Two micro-batches take turns, so that one's attention runs while the other is with the experts.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.backends.interface import AnyBackend
from treadle.backends.operands import Rows, RowsSpec
from treadle.distributed.group import Group


class Partners:
    """A partner has one micro-batch at a time, so sends and receipts pair off, and may block."""

    def __init__(
        self, pair: Group, pause: Callable[[], None], backend: AnyBackend, width: int, dtype: torch.dtype
    ) -> None:
        self._pair, self._other, self._pause = pair, 1 - pair.index, pause
        self._backend, self._width, self._dtype = backend, width, dtype
        self._rows = RowsSpec(backend.limits.tokens, width)
        self._owed: Tensor | None = None
        """Where the answer that the experts are working on will go."""

    def ask(self, x: Rows, residual: Rows | None) -> Rows:
        """On the attention's side, a layer's experts."""

        def ask(rows: Tensor, residual: Tensor | None = None) -> Sequence[Tensor]:
            self._collect()
            self._pair.send(torch.tensor([len(rows)], dtype=torch.int32, device=rows.device), self._other)
            self._send(rows)
            self._owed = answer = self._empty(len(rows))
            self._pause()
            if self._owed is answer:  # Otherwise the other micro-batch has collected it.
                self._collect()
            return [answer if residual is None else answer + residual]

        return self._backend.apply(ask, [x] if residual is None else [x, residual], [self._rows])[0]

    def answer(self, experts: Callable[[Rows], Rows]) -> None:
        """On the experts' side, the other end of `ask`."""

        def receive() -> Sequence[Tensor]:
            count = torch.empty(1, dtype=torch.int32, device=self._backend.device)
            self._pair.receive(count, self._other)
            return [self._receive(self._empty(int(count)))]

        def send(rows: Tensor) -> Sequence[Tensor]:
            self._send(rows)
            self._pause()
            return []

        self._backend.apply(send, [experts(self._backend.apply(receive, [], [self._rows])[0])], [])

    def _collect(self) -> None:
        if self._owed is not None:
            self._receive(self._owed)
        self._owed = None

    def _send(self, rows: Tensor) -> None:
        self._pair.send(rows.to(self._dtype).contiguous(), self._other)

    def _receive(self, rows: Tensor) -> Tensor:
        self._pair.receive(rows, self._other)
        return rows

    def _empty(self, rows: int) -> Tensor:
        return torch.empty(rows, self._width, dtype=self._dtype, device=self._backend.device)
