"""The workloads of `treadle bench`, timed as a caller sees them, and the memory bandwidth that bounds them."""

import functools
import random
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from treadle.backends.cpu.memory import reserve
from treadle.config.sampling import Sampling
from treadle.runtime.memory import sequence_bytes
from treadle.runtime.runtime import Runtime


@dataclass(frozen=True)
class Workloads:
    runtime: Runtime

    def prefill(self, tokens: int) -> float:
        """Prompt tokens a second, up to the first new token."""
        prompt, start = self._prompt(tokens), time.perf_counter()
        list(self.runtime.stream(self.runtime.requests([prompt], Sampling(max_new_tokens=1))))
        return tokens / (time.perf_counter() - start)

    def decode(self, tokens: int, batch_size: int = 1, context: int = 0, **sampling: Any) -> float:
        """New tokens a second over the batch, from prompts of one token or, with the prefill untimed, of `context`."""
        # A context is the same each time, so that only the warm-up has to compute it.
        prompts = [self._prompt(context, seed) if context else self._prompt(1) for seed in range(batch_size)]
        settings = Sampling(max_new_tokens=tokens + bool(context), ignore_eos=True, **sampling)
        start, pieces = time.perf_counter(), self.runtime.stream(self.runtime.requests(prompts, settings))
        prefilling = set(range(batch_size) if context else ())
        while prefilling:
            prefilling.discard(next(pieces).index)
            start = time.perf_counter()
        return sum(1 for _ in pieces) / (time.perf_counter() - start)

    def step_bytes(self, tokens: int, batch_size: int = 1, context: int = 0) -> float:
        """What a step of `decode` reads on average: one token's weights, and each request's cache."""
        placement = self.runtime.placement
        return placement.active_bytes + batch_size * sequence_bytes(placement.block_bytes, context + tokens // 2, 0)

    def _prompt(self, tokens: int, seed: int | None = None) -> list[int]:
        """Without a seed it is a fresh one, which the engine cannot find in its cache."""
        return random.Random(seed).choices(range(self.runtime.prompts.vocabulary), k=tokens)


def in_turns(rounds: int, *runs: Callable[[], Sequence[float]], on_round: Callable[[], object]) -> list[float]:
    """Each run's median. One that tries several settings gets that of its best."""
    results: list[list[Sequence[float]]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, own in zip(runs, results, strict=True):
            own.append(run())
        on_round()
    return [max(map(statistics.median, zip(*own, strict=True))) for own in results]


class Bandwidth:
    """How fast the threads read a buffer larger than any cache. On a shared machine that changes by the second."""

    def __init__(self, threads: int) -> None:
        # Imported late, so that a GPU can be measured from a checkout whose CPU kernels were never built.
        from treadle.backends.cpu import _bindings as ops
        from treadle.backends.cpu.library import Kernels

        self._data = reserve((2048, 65536), torch.int32, huge_pages=True)
        self._data.numpy().fill(1)
        call = ops.read_memory(self._data, torch.empty(len(self._data), dtype=torch.int32))
        self._read = functools.partial(Kernels(threads).run, call)
        self._rounds: list[tuple[float, float]] = []

    def around(self, run: Callable[[], float]) -> float:
        """Returns the run's speed, and notes beside it the best of eight passes before it and eight after."""
        before, speed, after = self._best_pass(), run(), self._best_pass()
        self._rounds.append((speed, max(before, after)))
        return speed

    def bytes_a_second(self) -> float:
        return statistics.median(bandwidth for _, bandwidth in self._rounds)

    def share(self, bytes_a_token: float) -> float:
        return statistics.median(speed * bytes_a_token / bandwidth for speed, bandwidth in self._rounds)

    def _best_pass(self) -> float:
        return self._data.nbytes / min(timeit.repeat(self._read, repeat=8, number=1))
