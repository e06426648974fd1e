"""Runs steps: a small one by replaying the CUDA graph of its bucket, and a large one operator by operator."""

import atexit
import bisect
import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.backends.cuda.batch import CudaBatch, Stage, feed
from treadle.backends.cuda.sampling import Sampler
from treadle.backends.cuda.transfers import pinned
from treadle.backends.step import Late, Limits, Result, Step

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
    """A `RunStep` that never waits for the device. Only reading its result does."""

    def __init__(self, forward: Forward, limits: Limits, device: torch.device, buckets: list[int]) -> None:
        self._forward, self._device, self._buckets = forward, device, buckets
        # Steps share their buffers, so all go to one stream, whichever thread or stream they come from.
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._stage, self._sampler = Stage(limits, device), Sampler(limits.tokens, device)
        self._replays: dict[int, Replay] = {}
        with self._on_device():
            record = _Graphs().record if buckets and self._stream else lambda call: call
            # Largest first, so that the others fit in the memory that it leaves in their pool.
            for rows in reversed(buckets):
                self._stage.load(Step(), rows)
                self._sampler.load([], rows)
                batch = self._stage.padded(rows)
                self._replays[rows] = record(functools.partial(_run, forward, self._sampler, batch, rows))

    @torch.inference_mode()
    def __call__(self, step: Step) -> Late:
        with self._on_device():
            logits, rows = self._launch(step)
            # The next step overwrites the tokens and a graph's logits, so both are copied before it.
            kept = None
            if undrawn := [row for row, draw in zip(rows, step.draws, strict=True) if not draw]:
                index = pinned(torch.tensor(undrawn, device="cpu"), self._device).to(self._device, non_blocking=True)
                kept = logits.index_select(0, index).float()
            places = [place for place, draw in enumerate(step.draws) if draw]
            tokens = self._sampler.tokens[: len(places)].to("cpu", non_blocking=True, copy=True)
            ended, width = self._stream.record_event() if self._stream else None, logits.shape[1]

        def wait() -> Result:
            if ended:
                ended.synchronize()
            host = np.empty((0, width), np.float32) if kept is None else kept.cpu().numpy()
            return Result(host, dict(zip(places, tokens.tolist(), strict=True)))

        return Late(wait)

    def _launch(self, step: Step) -> tuple[Tensor, Sequence[int]]:
        """Logits, and the row of them that each output has."""
        bucket = bisect.bisect_left(self._buckets, len(step.token_ids))
        is_eager = bucket == len(self._buckets)
        rows = range(len(step.draws)) if is_eager else step.output_rows
        draws = [(row, draw) for row, draw in zip(rows, step.draws, strict=True) if draw]
        if is_eager:
            if draws:
                self._sampler.load(draws, len(draws))
            return _run(self._forward, self._sampler, self._stage.packed(step), len(draws)), rows
        self._stage.load(step, size := self._buckets[bucket])
        self._sampler.load(draws, size)
        return self._replays[size](), rows

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """Triton launches on the current device and stream, and each thread has its own."""
        if not self._stream:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield


def _run(forward: Forward, sampler: Sampler, batch: CudaBatch, draws: int) -> Tensor:
    """A whole step, and all that a graph holds."""
    feed(batch, sampler.tokens)
    logits = forward(batch)
    if draws:
        sampler(logits, draws)
    return logits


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
