"""The workloads of `treadle bench`, timed as a caller sees them, and the processor's rates that bound them."""

import functools
import random
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from treadle.backends.cpu.memory import reserve
from treadle.backends.operands import Heads, LatentHeads
from treadle.config.sampling import Sampling
from treadle.model.parameters import MatrixSpec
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

    def prefill_products(self, tokens: int) -> float:
        """A token's multiply-adds in a prompt of that length: in every layer's matrices, and in attention."""
        layers, total = self.runtime.source.spec.layers, 0.0
        for layer in layers:
            total += sum(each.size for each in layer.weights() if isinstance(each, MatrixSpec))
            total -= sum(matrix.size * (1 - read) for matrix, read in layer.feed_forward.expert_weights())
        for heads in (each for layer in layers for each in (layer.mixer.state() if layer.mixer else ())):
            if isinstance(heads, Heads | LatentHeads):
                width = 2 * heads.dim if isinstance(heads, Heads) else 2 * heads.rank + heads.rotary_dim
                seen = min(heads.window or tokens, tokens)
                total += heads.queries * width * (seen - seen * (seen - 1) / (2 * tokens))
        return total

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


class PeakRate:
    """The most that the threads can do in a second. On a shared machine that changes by the second."""

    def __init__(self, threads: int, of: Literal["bytes", "products"]) -> None:
        """Bytes are read from a buffer larger than any cache, and products are of int8."""
        # Imported late, so that a GPU can be measured from a checkout whose CPU kernels were never built.
        from treadle.backends.cpu import _bindings as ops
        from treadle.backends.cpu.library import Kernels

        if of == "bytes":
            data = reserve((2048, 65536), torch.int32, huge_pages=True)
            data.numpy().fill(1)
            call, self._amount = ops.read_memory(data, torch.empty(len(data), dtype=torch.int32)), data.nbytes
        else:
            products, tasks = 3 << 24, 32 * threads
            call, self._amount = ops.multiply_bytes(products, torch.ones(tasks, dtype=torch.int32)), products * tasks
        self._pass = functools.partial(Kernels(threads).run, call)
        self._rounds: list[tuple[float, float]] = []

    def around(self, run: Callable[[], float]) -> float:
        """Returns the run's speed, and notes beside it the best of eight passes before it and eight after."""
        before, speed, after = self._best_pass(), run(), self._best_pass()
        self._rounds.append((speed, max(before, after)))
        return speed

    def median(self) -> float:
        return statistics.median(rate for _, rate in self._rounds)

    def share(self, amount_a_token: float) -> float:
        return statistics.median(speed * amount_a_token / rate for speed, rate in self._rounds)

    def _best_pass(self) -> float:
        return self._amount / min(timeit.repeat(self._pass, repeat=8, number=1))
