"""The backends that must agree with the reference backend, and how one is compared with it."""

import os
from dataclasses import astuple, dataclass

import pytest
import torch

from treadle.backends.interface import Setup
from treadle.backends.reference import ReferenceBackend
from treadle.backends.registry import BACKENDS
from treadle.backends.step import Chunk, Limits, Paged, Recurrent, Step, pages_for

WINDOWS = 0, 21, 37
LIMITS = Limits(256, 8, 512, {**{Paged(window): 48 for window in WINDOWS}, Recurrent(): 8})
_TOLERANCES = {"float32": 2e-4, "float16": 5e-3, "bfloat16": 4e-2}


@dataclass(frozen=True)
class Target:
    """The fields are `LLM`'s keywords."""

    backend: str
    device: str
    dtype: str
    exe_mode: str

    @property
    def is_interpreted(self):
        return (self.backend, self.device) == ("cuda", "cpu")

    def tolerance(self, int8=False):
        """As a share of a row's size. Only the cuda backend multiplies by the very numbers that int8 weights hold."""
        return max(_TOLERANCES[self.dtype], 5e-2 if int8 and self.backend != "cuda" else 0)

    def make(self, limits=LIMITS):
        dtype = getattr(torch, self.dtype)
        return BACKENDS[self.backend].make(Setup(limits, dtype, dtype, torch.device(self.device), 2, self.exe_mode))

    def check(self, build, steps, int8=False, unchecked=()):
        """`build` makes a forward function for a backend. The reference runs in float32, with no quantisation."""
        oracle = ReferenceBackend(Setup(LIMITS))
        backends = self.make(), oracle
        oracle.is_oracle = True
        runs = [backend.prepare(build(backend)) for backend in backends]
        for step in unchecked:
            runs[0](step)
        for step in steps:
            actual, expected = (torch.from_numpy(run(step).logits) for run in runs)
            assert actual.shape == expected.shape
            errors = row_errors(actual, expected)
            assert (errors <= self.tolerance(int8)).all(), f"row errors {errors} at positions {step.positions}"


def row_errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


# Triton reads the variable as it is imported, so one process cannot both interpret and compile.
interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
_TARGETS = {
    Target("cpu", "cpu", "float32", "replay"): [],
    Target("cpu", "cpu", "float32", "eager"): [],
    Target("cuda", "cpu", "float16", "replay"): [interpreted],
    Target("cuda", "cpu", "float32", "eager"): [interpreted, pytest.mark.slow],
    Target("cuda", "cuda", "bfloat16", "replay"): [pytest.mark.gpu],
    Target("cuda", "cuda", "float16", "eager"): [pytest.mark.gpu],
    Target("cuda", "cuda", "float32", "replay"): [pytest.mark.gpu],
    Target("ascend", "npu", "float16", "eager"): [pytest.mark.ascend],
    Target("ascend", "npu", "bfloat16", "ge_graph"): [pytest.mark.ascend],
    Target("ascend", "npu", "bfloat16", "npugraph_ex"): [pytest.mark.ascend],
}


def on_every_target(names="", cases=None, long=()):
    """Gives a test `target`, and `names` from each of `cases`, a dict by id. Those in `long` are slow to interpret."""
    params = [
        pytest.param(
            target,
            *values,
            marks=[*marks, pytest.mark.slow] if target.is_interpreted and case in long else marks,
            id="-".join([*astuple(target), case]).rstrip("-"),
        )
        for target, marks in _TARGETS.items()
        for case, values in (cases or {"": ()}).items()
        if not (case in long and pytest.mark.slow in marks)
    ]
    return pytest.mark.parametrize(("target", *names.split()), params)


def step_of(*chunks, outputs=None):
    """Each chunk is a sequence's pages, the range of its positions that the step holds, and perhaps its slots."""

    def chunk(pages, positions, slots=()):
        token_ids = [(37 * pages[0] + position) % LIMITS.tokens for position in positions]
        tables = [pages[: pages_for(positions.stop)]] * len(WINDOWS)
        return Chunk(
            token_ids, positions.start, [*tables, slots or [-1] * (len(positions) + 1)], [None] * len(positions)
        )

    step = Step([chunk(*each) for each in chunks])
    if outputs is not None:
        step.output_rows, step.draws = outputs, [None] * len(outputs)
    return step
