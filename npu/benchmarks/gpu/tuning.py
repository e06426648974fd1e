"""Times each candidate tile, for the products and the attention of some models."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
import triton
from torch import Tensor

from benchmarks.gpu.jobs import Link
from treadle.backends.cuda.attention import attention_case
from treadle.backends.cuda.backend import CudaBackend
from treadle.backends.cuda.batch import Stage
from treadle.backends.cuda.matmul import case_of
from treadle.backends.cuda.tiles import Case, Tile, Tiles, candidates
from treadle.backends.interface import Setup
from treadle.backends.operands import Heads, Projection
from treadle.backends.step import Chunk, Limits, Paged, Step, pages_for
from treadle.config.json_file import Config
from treadle.model.families import read_spec
from treadle.model.parameters import MatrixSpec
from treadle.model.spec import Spec
from treadle.weights.formats import SCHEMES

_TOLERANCE = 0.02  # Of the size of the default tile's result.
_MILLISECONDS = 10


@dataclasses.dataclass(frozen=True)
class Bench:
    device: torch.device = torch.device("cuda")
    dtype: torch.dtype = torch.bfloat16
    context: int = 2048
    sequences: int = 8

    def backend(self) -> CudaBackend:
        blocks = {Paged(): self.sequences * pages_for(self.context)}
        limits = Limits(self.context, self.sequences, self.context, blocks)  # type: ignore[arg-type]
        return CudaBackend(Setup(limits, self.dtype, self.dtype, self.device, exe_mode="eager"))

    def randoms(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def microseconds(self, run: Callable[[], Tensor]) -> float:
        """Each call finds the card's cache cold, as a layer does in a model."""
        return 1000 * float(triton.testing.do_bench(run, warmup=1, rep=_MILLISECONDS, return_mode="median"))


def tune_products(folders: Sequence[Path], quant: str, rows: int, link: Link, bench: Bench = Bench()) -> None:
    backend = bench.backend()
    matrices = (each for spec in _specs(folders) for each in spec.weights() if isinstance(each, MatrixSpec))
    layouts = (each.layout(SCHEMES[quant]) for each in matrices if each.role not in ("embedding", "exact"))
    for case, layout in {case_of(each, rows): dataclasses.replace(each, count=1) for each in layouts}.items():
        weights = [Projection(bench.randoms(each, layout.inputs) / layout.inputs**0.5) for each in layout.outputs]
        run = partial(backend.linear, bench.randoms(rows, layout.inputs), backend.matrix(layout, [weights]))
        _tune(case, backend, run, bench, link)


def tune_attention(folders: Sequence[Path], link: Link, bench: Bench = Bench()) -> None:
    backend, pages = bench.backend(), pages_for(bench.context)
    decode = [Chunk([0], bench.context - 1, [range(at * pages, (at + 1) * pages)]) for at in range(bench.sequences)]
    prefill = [Chunk([0] * bench.context, 0, [range(pages)])]
    caches = (each for spec in _specs(folders) for each in spec.state() if isinstance(each, Heads))
    for dim, heads in {triton.next_power_of_2(each.dim): each for each in caches}.items():
        cache = backend.cache(dataclasses.replace(heads, window=0))
        cache.tensors[0].normal_()
        for step in map(Step, (decode, prefill)):
            batch = Stage(backend.limits, backend.device).packed(step)
            attend = partial(
                backend.attend, batch, bench.randoms(len(step.token_ids), heads.queries * heads.dim), cache
            )
            _tune(attention_case(dim, batch.longest_run), backend, partial(_first, attend), bench, link)


def _first(attend: Callable[[], tuple[Tensor, Tensor | None]]) -> Tensor:
    return attend()[0]


def _specs(folders: Sequence[Path]) -> Iterator[Spec]:
    return (read_spec(Config.read(folder / "config.json")) for folder in folders)


def _tune(case: Case, backend: CudaBackend, run: Callable[[], Tensor], bench: Bench, link: Link) -> None:
    """A tile that the card has no room for is left out, and one that gives another result is an error."""
    backend.tiles, fitting = Tiles(), list[Tile]()
    expected = run().float()
    for tile in candidates(case):
        backend.tiles = Tiles({case: tile})
        try:
            error = float((run() - expected).norm() / expected.norm())
        except triton.OutOfResources:
            continue
        if error <= _TOLERANCE:
            fitting.append(tile)
        else:
            link.report("error", text=f"{tile} differs from the default by {error:.3g} in {case}\n")
    with link.alone():
        for tile in fitting:
            backend.tiles = Tiles({case: tile})
            link.report("tile", case=case, tile=dataclasses.astuple(tile), microseconds=bench.microseconds(run))
