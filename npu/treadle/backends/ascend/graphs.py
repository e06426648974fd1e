"""Decode as one compiled graph for each number of rows."""

import hashlib
import itertools
import logging
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.fx.experimental.sym_node import DynamicInt
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from treadle.backends.ascend import compilers
from treadle.backends.ascend.batch import Decode, Requests, lengths_at
from treadle.backends.ascend.device import torch_npu
from treadle.backends.ascend.scopes import Scopes
from treadle.backends.ascend.switches import Switches
from treadle.backends.step import Step

Forward = Callable[[Decode], Tensor]

_log = logging.getLogger("treadle")
_serial = itertools.count()
_NO_STEP = Step()


class DecodeGraphs:
    """The first step of each size is eager, which makes the side stream and shows what the graph will hold."""

    def __init__(self, forward: Forward, scopes: Scopes, switches: Switches, windows: Sequence[int]) -> None:
        self._forward, self._scopes, self._switches, self._windows = forward, scopes, switches, windows
        self._graphs: dict[int, Callable[..., Tensor]] = {}
        self._proven: set[int] = set()
        self._has_failed = False

    @staticmethod
    def rows_for(tokens: int) -> int:
        """A graph takes long to compile, so there is one for each power of two."""
        return 1 << (tokens - 1).bit_length()

    def __call__(self, batch: Decode) -> Tensor:
        rows = len(batch.token_ids)
        if self._has_failed:
            return self._forward(batch)
        if rows not in self._graphs:
            with _Fingerprint(self._scopes.mode, self._switches) as fingerprint:
                logits = self._forward(batch)
            self._graphs[rows] = self._compile(fingerprint.digest.hexdigest())
            return logits
        # npugraph_ex updates the attention's lengths in a captured graph, if they are symbols and not constants.
        lengths: list[Any] = [[*map(DynamicInt, each.lengths)] for each in batch.requests]
        if self._scopes.mode == "ge_graph":
            lengths = [lengths_at(batch.positions, window) for window in self._windows]
        tables = [each.table for each in batch.requests]
        try:
            logits = self._graphs[rows](batch.token_ids, batch.positions, batch.places, tables, lengths)
        except RuntimeError as error:
            # GE compiles, and npugraph_ex captures, in a graph's first call, when Dynamo is done. A warm-up may have
            # written the cache by then, and the eager step writes the same slots again.
            if rows in self._proven and not isinstance(error, TorchDynamoException):
                raise
            cause = str(error).strip().partition("\n")[0]
            _log.warning("decode stays eager, as %s could not compile it: %s", self._scopes.mode, cause)
            self._has_failed = True
            return self._forward(batch)
        self._proven.add(rows)
        return logits

    def _compile(self, fingerprint: str) -> Callable[..., Tensor]:
        switches = self._switches
        # Dynamo keeps 8 versions of a code object, and torchair stops caching at the second, so each graph has a copy.
        code = _Model.decode.__code__.replace(co_name=f"decode_{next(_serial)}")
        model = _Model(self._forward, self._scopes, switches, fingerprint)
        method = types.MethodType(types.FunctionType(code, globals(), "decode"), model)
        compiler, settings = compilers.for_decode(self._scopes.mode, switches)
        return compiler(method, dynamic=False, **settings)


class _Model(torch.nn.Module):
    """The compile cache takes only a module's method, and knows the module by its text alone."""

    def __init__(self, forward: Forward, scopes: Scopes, switches: Switches, fingerprint: str) -> None:
        super().__init__()
        self._run, self._scopes, self._switches, self._fingerprint = forward, scopes, switches, fingerprint

    def extra_repr(self) -> str:
        return self._fingerprint

    def decode(
        self, token_ids: Tensor, positions: Tensor, places: list[Tensor], tables: list[Tensor], lengths: list[Any]
    ) -> Tensor:
        batch = Decode(_NO_STEP, token_ids, positions, None, places, [*map(Requests, tables, lengths)])
        if not self._switches.enable_superkernel:
            return self._run(batch)
        with self._scopes.super_kernel("decode", "stream-fusion=1" if self._switches.enable_multi_streams else ""):
            return self._run(batch)


class _Fingerprint(TorchDispatchMode):
    """A digest of every operator that runs, with its constants and shapes, and of the code that calls them.

    Cached code runs with no guards, so all that could make it wrong must be in its name. Weights are its arguments.
    """

    def __init__(self, mode: str, switches: Switches) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.digest = hashlib.sha256(repr((mode, switches, torch.__version__, torch_npu().__version__)).encode())
        if switches.enable_cache_compile:
            for source in sorted(Path(__file__).parents[2].rglob("*.py")):
                self.digest.update(source.read_bytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fixed = {name: value for name, value in (kwargs or {}).items() if name != "actual_seq_kvlen"}
        leaves = [_described(leaf) for leaf in pytree.tree_leaves((args, fixed))]
        self.digest.update(repr((str(func), list(fixed), leaves)).encode())
        return func(*args, **kwargs or {})


def _described(argument: object) -> object:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    # Others, such as a process group, would print their address.
    return argument if isinstance(argument, int | float | str | torch.dtype | None) else type(argument)
