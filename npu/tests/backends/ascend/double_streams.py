"""Streams and events that run nothing in parallel, but notice where real ones would race."""

import collections
import contextlib

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class Streams(TorchDispatchMode):
    """As a context, it fails an operator that reads what another stream may not have written yet."""

    def __init__(self, refuse_in_ge):
        super().__init__()
        self._refuse_in_ge = refuse_in_ge
        self.default = self.current = Stream(self)
        self._writers = {}
        self._kept_for = collections.defaultdict(set)
        self.unkept = []
        """The operators that read another stream's memory, which the allocator was then free to reuse."""

    def writer(self, tensor):
        return self._writers[_memory(tensor)][0]

    @contextlib.contextmanager
    def use(self, stream):
        self._refuse_in_ge("a real stream")
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def keep(self, tensor, stream):
        self._refuse_in_ge("record_stream")
        self._kept_for[_memory(tensor)].add(stream)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        stream, read = self.current, _tensors((args, kwargs))
        for memory in map(_memory, read):
            writer, tick, _ = self._writers.get(memory, (stream, 0, None))
            assert stream.seen[writer] >= tick, f"{func} races with another stream"
            if writer is not stream and stream not in self._kept_for[memory]:
                self.unkept.append(func)
        result = func(*args, **kwargs or {})
        stream.seen[stream] += 1
        stream.work.append((str(func), stream.cores))
        for tensor in _tensors(result):
            if func._schema.is_mutable or _memory(tensor) not in map(_memory, read):
                # Holding the tensor keeps its address from being used again.
                self._writers[_memory(tensor)] = (stream, stream.seen[stream], tensor)
        return result


class Stream:
    def __init__(self, streams, priority=0):
        self._streams, self.priority = streams, priority
        self.seen = collections.Counter()
        """How many operators of each stream are known to be done before this one's next."""
        self.cores = None
        self.work = []

    def wait_stream(self, other):
        self._streams._refuse_in_ge("wait_stream")
        self.seen |= other.seen


class Event:
    def __init__(self, streams):
        self._streams, self._seen = streams, collections.Counter()

    def record(self):
        self._streams._refuse_in_ge("an event")
        self._seen = self._streams.current.seen.copy()

    def wait(self):
        self._streams._refuse_in_ge("an event")
        self._streams.current.seen |= self._seen


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.numel()]


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()
