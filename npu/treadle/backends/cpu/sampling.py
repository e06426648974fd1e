"""Draws a step's tokens inside its native call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu import abi
from treadle.backends.cpu.memory import reserve
from treadle.backends.step import Draw, Result

_NO_DRAW = Draw(-1.0, 0, 1.0, 0.0)


class Sampler:
    """For logits of one shape. `load` comes before a step that ends with `call`, and `result` after it."""

    def __init__(self, rows: int) -> None:
        self._draws, self._tokens = reserve((rows, len(_NO_DRAW)), torch.float64), reserve((rows,), torch.int32)
        self._arrays = self._draws.numpy(), self._tokens.numpy()

    def call(self, count: Tensor, logits: Tensor) -> abi.Call:
        self._logits, logits = logits.numpy(), logits[: len(self._draws)]
        scratch = reserve((len(logits), 2, -(-logits.shape[1] // ops.SAMPLED_AT_ONCE)), torch.float32)
        return ops.sample(count, logits, self._draws[: len(logits)], scratch, self._tokens[: len(logits)])

    def load(self, draws: Sequence[Draw | None]) -> None:
        for row, draw in enumerate(draws):
            self._arrays[0][row] = (draw if draw.top_k < 2**31 else draw._replace(top_k=0)) if draw else _NO_DRAW

    def result(self, draws: Sequence[Draw | None]) -> Result:
        drawn = self._arrays[1][: len(draws)].tolist()
        tokens = {row: drawn[row] for row, draw in enumerate(draws) if draw}
        if 0 < len(tokens) < len(draws):
            return Result(self._logits[[row for row, draw in enumerate(draws) if not draw]], tokens)
        return Result(self._logits[: len(draws) - len(tokens)], tokens)
