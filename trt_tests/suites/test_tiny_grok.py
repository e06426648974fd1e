"""The Grok suite's steps on a CPU. Random weights cannot summarize, so the gate is agreement with one rank."""

import dataclasses
from pathlib import Path

import pytest

from suites import faults, tiny_grok
from treadle_qualify import Task, Treadle, gates, unmet
from treadle_qualify.drivers.launch import find_mpirun
from treadle_qualify.fixtures import Qualify

TASK = Task(prompt="{article}", samples=16, max_new_tokens=8)
SUMMARIES_ONLY = dataclasses.replace(TASK, sampling_prompt=None)


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tiny_grok.write(tmp_path_factory.mktemp("tiny grok"))


def grok(model: Path) -> Treadle:
    return Treadle(model, quant="int8", dtype="bfloat16", threads=1)


def one_rank(model: Path) -> Treadle:
    return dataclasses.replace(grok(model), convert=False)


def test_eight_ranks_under_mpirun(qualify: Qualify, model: Path) -> None:
    if not find_mpirun():
        unmet("Open MPI's mpirun", "none on PATH or in MPIRUN")
    engine = dataclasses.replace(grok(model), tp=8, launcher="mpirun")
    result = qualify(engine, [gates.Agreement()], reference=one_rank(model), task=TASK)
    assert result.reference
    assert len(set(result.reference.measurement.summaries)) == len(result.samples), "the model ignores its input"


def test_swapped_shards_fail_under_our_launcher(qualify: Qualify, model: Path, tmp_path: Path) -> None:
    swapped = faults.swapped_shards(model, tmp_path / "swapped", ranks=8)
    engine = dataclasses.replace(grok(swapped), tp=2, launcher="treadle-run", convert=False)
    result = qualify(engine, [gates.Agreement()], reference=one_rank(model), task=SUMMARIES_ONLY, check=False)
    assert result.failed_gates == ["agreement"], result.error
