"""The workloads of `treadle bench`, timed through `LLM`, and the memory bandwidth that bounds them."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from treadle.backends.cpu.memory import reserve
from treadle.llm import LLM
from treadle.settings import Sampling
from treadle.step import PAGE_SIZE


@dataclass(frozen=True)
class Workloads:
    llm: LLM

    def prefill(self, tokens: int) -> float:
        """Prompt tokens a second, up to the first new token."""
        prompt, start = self._prompt(tokens), time.perf_counter()
        self.llm.generate([prompt], Sampling(max_new_tokens=1))
        return tokens / (time.perf_counter() - start)

    def decode(self, tokens: int, batch_size: int = 1, context: int = 0, **sampling: Any) -> float:
        """New tokens a second over the batch, from prompts of one token or, with the prefill untimed, of `context`."""
        # A context is the same each time, so that only the warm-up has to compute it.
        prompts = [self._prompt(context, seed) if context else self._prompt(1) for seed in range(batch_size)]
        settings = Sampling(max_new_tokens=tokens + bool(context), ignore_eos=True, **sampling)
        start, pieces = time.perf_counter(), self.llm.stream(prompts, settings)
        prefilling = set(range(batch_size) if context else ())
        while prefilling:
            prefilling.discard(next(pieces).index)
            start = time.perf_counter()
        return sum(1 for _ in pieces) / (time.perf_counter() - start)

    def step_bytes(self, tokens: int, batch_size: int = 1, context: int = 0) -> float:
        """What a step of `decode` reads on average: one token's weights, and each request's cache."""
        placement = self.llm._runtime.placement
        return placement.active_bytes + batch_size * (context + tokens / 2) * placement.page_bytes / PAGE_SIZE

    def _prompt(self, tokens: int, seed: int | None = None) -> list[int]:
        """Without a seed it is a fresh one, which the engine cannot find in its cache."""
        return random.Random(seed).choices(range(self.llm._runtime.prompts.vocabulary), k=tokens)


def in_turns(rounds: int, *runs: Callable[[], Sequence[float]], on_round: Callable[[], object]) -> list[float]:
    """Each run's median. One that tries several settings gets that of its best."""
    results: list[list[Sequence[float]]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, own in zip(runs, results, strict=True):
            own.append(run())
        on_round()
    return [max(map(statistics.median, zip(*own, strict=True))) for own in results]


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that the threads can read from a buffer larger than any cache: the best of several passes."""
    # Imported late, so that a GPU can be measured from a checkout whose CPU kernels were never built.
    from treadle.backends.cpu import _bindings as ops
    from treadle.backends.cpu.library import Kernels

    data = reserve((2048, 65536), torch.int32, huge_pages=True)
    data.numpy().fill(1)
    kernels, call = Kernels(threads), ops.read_memory(data, torch.empty(len(data), dtype=torch.int32))
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        kernels.run(call)
        seconds.append(time.perf_counter() - start)
    return data.nbytes / min(seconds)
