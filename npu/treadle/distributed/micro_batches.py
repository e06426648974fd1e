"""Micro-batches: two halves of a step take turns, so that one computes while the other's collective is under way."""

import concurrent.futures
import itertools
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from treadle.backends.step import Chunk, Step

T = TypeVar("T")

LEAST_TOKENS = 64
"""A smaller piece of a prompt would spend its time reading the weights."""


def cut(step: Step, count: int, within_chunks: bool) -> list[Step]:
    """Into parts of like size, some of which may be empty. Each must come to a layer before the next one does."""
    if count == 1:
        return [step]
    tokens = len(step.token_ids)
    allowed = range(tokens + 1) if within_chunks and tokens >= count * LEAST_TOKENS else step.bounds
    cuts = [min((abs(each * count - index * tokens), each) for each in allowed)[1] for index in range(count + 1)]
    parts = []
    for low, high in itertools.pairwise(cuts):
        pieces = (piece_of(each, max(low - rows.start, 0), max(high - rows.start, 0)) for rows, each in step.by_chunk())
        parts.append(Step([piece for piece in pieces if piece.token_ids]))
    return parts


def piece_of(chunk: Chunk, low: int, high: int) -> Chunk:
    """Those of its tokens. Unless that is all or none, it must have no recurrent state."""
    undrawn = len(chunk.token_ids) - len(chunk.draws)
    draws = chunk.draws[max(low - undrawn, 0) : max(high - undrawn, 0)]
    return chunk._replace(token_ids=chunk.token_ids[low:high], start=chunk.start + low, draws=draws)


class MicroBatches:
    """The turns alternate strictly, so every rank starts the halves' collectives in the same order."""

    def __init__(self, device: torch.device) -> None:
        self._changed = threading.Condition()
        self._turn = self._running = 0
        # A new thread starts on an accelerator's first device.
        enter = None if device.type == "cpu" else lambda: torch.accelerator.set_device_index(device.index)
        self._second_thread = concurrent.futures.ThreadPoolExecutor(1, initializer=enter)

    def run(self, first: Callable[[], T], second: Callable[[], T]) -> list[T]:
        self._turn, self._running = 0, 2
        later = self._second_thread.submit(self._run_half, 1, second)
        return [self._run_half(0, first), later.result()]

    def pause(self) -> None:
        """Lets the other half run up to its own next pause, if there is one."""
        if self._running == 2:
            own = self._turn
            self._pass_to(1 - own)
            self._wait_for(own)

    def _run_half(self, own: int, work: Callable[[], T]) -> T:
        self._wait_for(own)
        try:
            return work()
        finally:
            self._running -= 1
            self._pass_to(1 - own)

    def _pass_to(self, half: int) -> None:
        with self._changed:
            self._turn = half
            self._changed.notify()

    def _wait_for(self, half: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._turn == half)
