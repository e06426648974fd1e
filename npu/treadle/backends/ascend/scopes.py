"""Streams, events, core limits, super-kernels and prefetches, each made the way that the mode allows.

A GE graph has no streams or events: its operators carry a stream's tag, and are ordered by the tensors that they read.
Eager code and npugraph_ex have real ones. Code that is not being compiled is eager whatever the mode, as prefill is.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from treadle.backends.ascend.device import torch_npu
from treadle_common.errors import UserError

Mode = Literal["eager", "ge_graph", "npugraph_ex"]
Scope: TypeAlias = contextlib.AbstractContextManager[Any]

MAIN_STREAM = "default"
_MODES: dict[str, Mode] = {
    "eager": "eager",
    "ge_graph": "ge_graph",
    "npugraph_ex": "npugraph_ex",
    "acl_graph": "npugraph_ex",
    "replay": "npugraph_ex",
}


def mode_named(exe_mode: str) -> Mode:
    if exe_mode not in _MODES:
        raise UserError(f"exe_mode must be one of {', '.join(_MODES)}, not {exe_mode!r}")
    return _MODES[exe_mode]


class Scopes:
    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self._streams: dict[str, Any] = {}

    @property
    def in_ge_graph(self) -> bool:
        return self.mode == "ge_graph" and torch.compiler.is_compiling()

    def stream(self, tag: str, priority: int = 0) -> Scope:
        """Work in the scope starts after what is queued so far. Work after the scope does not wait for it."""
        if self.in_ge_graph:
            return _marker("npu_stream_switch", tag, priority)
        npu, stream = torch_npu().npu, self._stream(tag, priority)
        stream.wait_stream(npu.current_stream())
        scope: Scope = npu.stream(stream)
        return scope

    def join(self, tag: str, results: Sequence[Tensor]) -> None:
        """Lets the current stream read the `results` of another."""
        if not self.in_ge_graph:
            current = torch_npu().npu.current_stream()
            current.wait_stream(self._stream(tag))
            for result in results:
                result.record_stream(current)

    def after(self, out: Tensor, dependency: Tensor) -> Tensor:
        """`out`, for work that must follow whatever makes `dependency`."""
        if self.in_ge_graph:
            ordered: Tensor = torchair().scope.npu_wait_tensor(out, dependency)
            return ordered
        # A tensor does not say which stream writes it.
        npu = torch_npu().npu
        for stream in (npu.default_stream(), *self._streams.values()):
            npu.current_stream().wait_stream(stream)
        return out

    def record(self, event: Any) -> None:
        if not self.in_ge_graph:
            event.record()

    def wait(self, event: Any) -> None:
        if not self.in_ge_graph:
            event.wait()

    def keep_for(self, tensor: Tensor, tag: str) -> None:
        """Keeps the allocator from reusing the memory while that stream may still read it."""
        if not self.in_ge_graph:
            tensor.record_stream(self._stream(tag))

    def cores(self, cube: int, vector: int) -> Scope:
        """Limits the cores that the current stream's operators take."""
        if self.in_ge_graph:
            return _marker("limit_core_num", cube, vector)
        scope: Scope = torch_npu().npu.npugraph_ex.scope.limit_core_num(cube, vector)
        return scope

    def super_kernel(self, name: str, options: str = "") -> Scope:
        """Only GE takes scopes. npugraph_ex has an option for the whole graph."""
        return _marker("super_kernel", name, options) if self.in_ge_graph else contextlib.nullcontext()

    def prefetch(self, weight: Tensor, dependency: Tensor | None, size: int, offset: int = 0) -> None:
        """Starts loading up to `size` bytes into the L2 cache, once `dependency` is made."""
        weight_bytes = weight.numel() * weight.element_size()
        if size < 0 or not 0 <= offset <= weight_bytes:
            raise ValueError(f"cannot prefetch {size} bytes from offset {offset} of a weight of {weight_bytes} bytes")
        # It is only a hint, so what the operator would refuse is left out: nothing to load, or no place in a graph.
        if size and offset < weight_bytes and (dependency is not None or not torch.compiler.is_compiling()):
            torch_npu().npu_prefetch(weight, dependency, size, offset)

    def _stream(self, tag: str, priority: int = 0) -> Any:
        if tag == MAIN_STREAM:
            return torch_npu().npu.default_stream()
        if tag not in self._streams:
            self._streams[tag] = torch_npu().npu.Stream(priority=priority)
        return self._streams[tag]


def torchair() -> Any:
    torch_npu()
    import torchair

    return torchair


def _marker(name: str, *arguments: object) -> Scope:
    scope: Scope = getattr(torchair().scope, name)(*arguments)
    return scope
