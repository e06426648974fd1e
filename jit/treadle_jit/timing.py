"""Compares the speed of several callables on a machine whose own speed drifts."""

import time
from collections.abc import Callable, Sequence

import torch

_ROUNDS = 15
_ROUND_SECONDS = 0.01
_LEAST_ROUNDS = 3


def seconds_per_call(steps: Sequence[Callable[[], object]], rounds: int = _ROUNDS, enough: float = 2.0) -> list[float]:
    """The steps take turns, so that drift falls on all alike. Each gets its lower quartile: noise only adds time.

    Rounds end early once they have taken `enough` seconds for each step.
    """
    repeats = []
    for step in steps:
        _time(step, 2)
        repeats.append(max(1, min(1000, int(_ROUND_SECONDS / _time(step, 1)))))
    samples: list[list[float]] = [[] for _ in steps]
    deadline = time.perf_counter() + enough * len(steps)
    for done in range(rounds):
        if done >= _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for step, count, times in zip(steps, repeats, samples, strict=True):
            times.append(_time(step, count))
    return [sorted(times)[len(times) // 4] for times in samples]


def _time(step: Callable[[], object], count: int) -> float:
    _wait_for_device()
    start = time.perf_counter()
    for _ in range(count):
        step()
    _wait_for_device()
    return (time.perf_counter() - start) / count


def _wait_for_device() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
