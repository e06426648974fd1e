"""Micro-batches: two halves of a step take turns, so that one computes while the other's collective is under way."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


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
