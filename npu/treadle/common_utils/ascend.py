"""The helpers for Ascend's streams and scopes. With its switch off, each does nothing and needs no Ascend software.

Each acts in the way that the running mode allows, so one flag serves eager prefill and compiled decode alike.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from treadle.backends.ascend.scopes import Scope, Scopes, mode_named

_scopes = Scopes("ge_graph")


def set_exe_mode(exe_mode: str) -> None:
    """Says which compiler will trace the helpers, as they cannot tell. Until it is called, they take it for GE."""
    _scopes.mode = mode_named(exe_mode)


class FakeContextManager:
    """The scope of a switch that is off."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        return None


def superkernel_scope(enable: bool, scope: str | None, options: str | None = None) -> Scope:
    """In a GE graph, merges the scope's operators into one kernel."""
    return _scopes.super_kernel(scope or "", options or "") if enable else FakeContextManager()


def npu_stream_switch(switch_flag: bool, stream_tag: str, stream_priority: int = 0) -> Scope:
    """Runs the scope on the stream of that tag. Read its results after `wait_event` or `npu_wait_tensor`."""
    return _scopes.stream(stream_tag, stream_priority) if switch_flag else FakeContextManager()


def limit_core_num(switch_flag: bool, aic_num: int | str, aiv_num: int | str) -> Scope:
    """Gives the scope's operators at most so many cube and vector cores."""
    return _scopes.cores(int(aic_num), int(aiv_num)) if switch_flag else FakeContextManager()


def npu_wait_tensor(switch_flag: bool, out: Tensor, wait_tensor: Tensor) -> Tensor:
    """Returns `out`, ordered after `wait_tensor`."""
    return _scopes.after(out, wait_tensor) if switch_flag else out


def record_event(switch_flag: bool, events: Sequence[Any], idx: int) -> None:
    """Takes plain and tagged events alike. A GE graph, which its tensors order, has none."""
    if switch_flag:
        _scopes.record(events[idx])


def wait_event(switch_flag: bool, events: Sequence[Any], idx: int) -> None:
    """Holds the current stream until the event's last record is reached."""
    if switch_flag:
        _scopes.wait(events[idx])


def record_stream(switch_flag: bool, out: Tensor, stream_id: str) -> None:
    """Keeps `out`'s memory while the stream of that tag may read it. "default" is the main stream."""
    if switch_flag:
        _scopes.keep_for(out, stream_id)


def npu_prefetch(switch_flag: bool, weight: Tensor, depend: Tensor | None, size: int, offset: int = 0) -> None:
    """Starts loading `size` bytes of `weight` into the L2 cache, once `depend` is made. Size 0 loads nothing."""
    if switch_flag:
        _scopes.prefetch(weight, depend, size, offset)
