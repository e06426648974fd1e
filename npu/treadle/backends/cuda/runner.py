"""Runs steps: a small one by replaying the CUDA graph of its bucket, and a large one operator by operator."""

import atexit
import bisect
import contextlib
import functools
import gc
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from treadle.backends.cuda.batch import CudaBatch, Stage
from treadle.backends.cuda.sampling import Sampler
from treadle.backends.step import Limits, Result, Step

Forward = Callable[[CudaBatch], Tensor]
Replay = Callable[[], Tensor]

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Even with few sequences, drafts and short prompts make steps of this many tokens.
_LEAST_REACH = 32


def buckets_for(limits: Limits) -> list[int]:
    """The numbers of tokens that get a graph, in order."""
    reach = min(max(limits.sequences, _LEAST_REACH), limits.tokens, _BUCKETS[-1])
    return [*(rows for rows in _BUCKETS if rows < reach), reach]


class Runner:
    """A `RunStep`. It waits for the device to take the step, and for the answer, and never in between."""

    def __init__(self, forward: Forward, limits: Limits, device: torch.device, buckets: list[int]) -> None:
        self._forward, self._device, self._buckets = forward, device, buckets
        self._stage = Stage(limits, device)
        self._replays: dict[int, Replay] = {}
        with self._on_device():
            record = _Graphs().record if buckets and device.type == "cuda" else lambda call: call
            # Largest first, so that the others fit in the memory that it leaves in their pool.
            for rows in reversed(buckets):
                self._stage.load(Step(), rows)
                self._replays[rows] = record(functools.partial(forward, self._stage.padded(rows)))

    @torch.inference_mode()
    def __call__(self, step: Step) -> Result:
        draws = {place: draw for place, draw in enumerate(step.draws) if draw}
        with self._on_device():
            sampler, logits = Sampler([*draws.values()], self._device), self._logits(step)
            drawn, kept = logits, logits[:0]
            if len(draws) < len(logits):
                drawn, kept = logits[[*draws]], logits[[row for row in range(len(logits)) if row not in draws]]
            return Result(kept.float().cpu().numpy(), dict(zip(draws, sampler(drawn).tolist(), strict=True)))

    def _logits(self, step: Step) -> Tensor:
        tokens = len(step.token_ids)
        bucket = bisect.bisect_left(self._buckets, tokens)
        if bucket == len(self._buckets):
            return self._forward(self._stage.packed(step))
        rows = self._buckets[bucket]
        self._stage.load(step, rows)
        logits = self._replays[rows]()
        if step.output_rows == list(range(tokens)):
            return logits[:tokens]
        return logits.index_select(0, self._stage.output_rows(step))

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the current device, and each thread has its own."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()


class _Graphs:
    """Graphs that share their memory, so one's result must be read before another is replayed."""

    def __init__(self) -> None:
        gc.collect()  # An earlier model's graph must not be destroyed in the middle of a capture.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._alive: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        # Destroying NCCL's communicator waits for the graphs that hold its calls. The later handler runs first.
        atexit.register(self._release)

    def record(self, call: Replay) -> Replay:
        # A capture may not load a kernel, start cuBLAS or connect NCCL, so a first call does. It is on another stream
        # so that cuBLAS makes the capture's workspace in the pool, where it outlives torch.compile's clearing of them.
        call()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a call that NCCL's watchdog makes from its own thread would spoil the capture.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            result = call()
        self._alive.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def _release(self) -> None:
        for graph in self._alive:
            graph.reset()
