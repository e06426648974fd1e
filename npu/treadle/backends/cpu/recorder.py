"""Calls of the C++ kernels, run one by one or recorded once and replayed, and the buffers between them."""

import functools
import itertools
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from treadle.backends.cpu import _bindings as ops
from treadle.backends.cpu import abi
from treadle.backends.cpu.batch import CpuBatch
from treadle.backends.cpu.channels import Channels
from treadle.backends.cpu.library import Kernels, Program
from treadle.backends.cpu.memory import BufferPool
from treadle.backends.cpu.sampling import Sampler
from treadle.backends.interface import Backend, RowsFunction, Setup
from treadle.backends.operands import Cache, CacheSpec, RowsSpec
from treadle.backends.step import Result, RunStep, Step
from treadle_common.errors import UserError


class Buffer:
    """`Rows` with room for the largest step, and the address that says how many of its rows a step uses."""

    def __init__(self, count: Tensor, pool: BufferPool, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.count = count
        self.data = pool.lend(self, shape, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def heads(self, count: int) -> Tensor:
        return torch.unflatten(self.data, 1, (count, -1))


class Recorder(Backend[Buffer, CpuBatch]):
    _batch: CpuBatch
    """Of the forward pass that is being recorded or run."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._kernels, self._eager = Kernels(setup.threads), setup.exe_mode == "eager"
        self._recording: list[abi.Call | Callable[[], None]] = []
        self._buffers = BufferPool()
        self._channels: set[Channels] = set()
        """Those that the recording uses."""

    def prepare(self, forward: Callable[[CpuBatch], Buffer]) -> RunStep:
        batch, sampler = CpuBatch(self.limits), Sampler(self.limits.tokens)

        def emit_all() -> None:
            self._batch = batch
            logits = forward(batch)
            self._emit(sampler.call(batch.outputs, logits.data))

        stretches: list[Callable[[], object]] = [emit_all] if self._eager else []
        if not self._eager:
            emit_all()
        for is_native, calls in itertools.groupby(self._recording, lambda call: isinstance(call, abi.Call)):
            stretch: list[Any] = list(calls)
            replay = functools.partial(_replay, self._kernels, self._channels)
            stretches += [functools.partial(replay, Program(stretch))] if is_native else stretch
        # Another recording may run while this one waits in `apply`, so it gets buffers of its own.
        self._recording, self._buffers, self._channels = [], BufferPool(), set()

        def run(step: Step) -> Result:
            batch.fill(step)
            sampler.load(step.draws)
            for stretch in stretches:
                stretch()
            return sampler.result(step.draws)

        return run

    def apply(self, function: RowsFunction, inputs: Sequence[Buffer], outputs: Sequence[RowsSpec]) -> Sequence[Buffer]:
        counter = functools.partial(torch.zeros, 1, dtype=torch.int32, device="cpu")
        made = [Buffer(counter(), self._buffers, (each.most_rows, each.width), each.dtype) for each in outputs]
        # Only the memory: a recording that held the `Buffer` would keep their buffers from the next layer.
        sources, targets = ([(rows.count.numpy(), rows.data) for rows in side] for side in (inputs, made))

        def call() -> None:
            results = function(*(data[: count[0]] for count, data in sources))
            for (count, data), result in zip(targets, results, strict=True):
                count[0] = len(result)
                data[: len(result)] = result

        if self._eager:
            call()
        else:
            self._recording.append(call)
        return made

    def all_reduce(self, x: Buffer, channels: Channels, residual: Buffer | None = None) -> Buffer:
        """The sum of the members' rows, in their order."""
        out = residual or self._like(x, x.shape[1])
        self._emit_exchange(channels, channels.all_reduce(x.count, x.data, out is residual, out.data))
        return out

    def all_gather(self, x: Buffer, channels: Channels, widths: Sequence[int]) -> Buffer:
        """The members' rows side by side."""
        out = self._like(x, sum(widths))
        self._emit_exchange(channels, channels.all_gather(x.count, x.data, widths, out.data))
        return out

    def _like(self, x: Buffer, *shape: int, dtype: torch.dtype = torch.float32) -> Buffer:
        """As many rows as `x` has, of another shape."""
        return Buffer(x.count, self._buffers, (len(x.data), *shape), dtype)

    def _adapters_of(self, x: Buffer) -> Tensor:
        """Of each of its rows, which are the step's tokens or its outputs."""
        batch = self._batch
        if x.count is not batch.tokens and x.count is not batch.outputs:
            raise UserError("an adapter touches a layer of this model for which LoRA is not implemented")
        return batch.adapters if x.count is batch.tokens else batch.output_adapters

    def _emit(self, call: abi.Call) -> None:
        if self._eager:
            self._kernels.run(call)
        else:
            self._recording.append(call)

    def _emit_exchange(self, channels: Channels, call: abi.Call) -> None:
        self._emit(call)
        self._channels.add(channels)
        channels.check()


def _replay(kernels: Kernels, used: Set[Channels], program: Program) -> None:
    kernels.replay(program)
    for channels in used:
        channels.check()


def paging(batch: CpuBatch, cache: Cache[CacheSpec]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return batch.tokens, batch.positions, *batch.tables[cache.group]


def check_head(dim: int) -> None:
    if dim > ops.MOST_HEAD_DIM:
        raise UserError(f"the CPU kernels take heads of up to {ops.MOST_HEAD_DIM} values; use --backend reference")
