"""The Grok suite's steps on a CPU. Random weights cannot summarize, so the gate is agreement with one rank."""

import dataclasses
import sys
from pathlib import Path

import pytest

from suites import faults, tiny_grok
from treadle_common.errors import UserError
from treadle_qualify import Task, Treadle, check_call, gates, unmet
from treadle_qualify.drivers.launch import find_mpirun
from treadle_qualify.fixtures import Qualify

TASK = Task(prompt="{article}", samples=16, max_new_tokens=8)
SUMMARIES_ONLY = dataclasses.replace(TASK, sampling_prompt=None)
# Ranks add in another order, which now and then tips a near tie. A real fault leaves almost no word the same.
AGREEMENT = gates.Agreement(0.75)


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
    result = qualify(engine, [AGREEMENT], reference=one_rank(model), task=TASK)
    assert result.reference
    assert len(set(result.reference.measurement.summaries)) == len(result.samples), "the model ignores its input"


def test_answers_survive_an_mpirun_that_mixes_its_streams(
    qualify: Qualify, model: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    """Open MPI 5 does so whenever work lasts long enough to draw a progress bar."""
    mixing = tmp_path / "mpirun"
    mixing.write_text('#!/bin/sh\nwhile [ "$1" != none ]; do shift; done; shift; printf "\\rGenerating"; exec "$@"\n')
    mixing.chmod(0o755)
    monkeypatch.setenv("MPIRUN", str(mixing))
    engine = dataclasses.replace(one_rank(model), launcher="mpirun")
    result = qualify(engine, [gates.Rouge()], task=SUMMARIES_ONLY, check=False)
    assert result.engine, result.error
    assert len(set(result.engine.measurement.summaries)) == len(result.samples)


def test_swapped_shards_fail_under_our_launcher(qualify: Qualify, model: Path, tmp_path: Path) -> None:
    swapped = faults.swapped_shards(model, tmp_path / "swapped", ranks=8)
    engine = dataclasses.replace(grok(swapped), tp=2, launcher="treadle-run", convert=False)
    result = qualify(engine, [AGREEMENT], reference=one_rank(model), task=SUMMARIES_ONLY, check=False)
    assert result.failed_gates == ["agreement"], result.error
    assert result.engine
    assert result.engine.measurement.tokens_per_second, "a speed gate would have no figure from several ranks"


@pytest.mark.slow
def test_a_finished_engine_passes_until_its_files_are_swapped(qualify: Qualify, model: Path, tmp_path: Path) -> None:
    treadle, checkpoint, engine = (
        [sys.executable, "-m", "treadle.cli.main"],
        tmp_path / "checkpoint",
        tmp_path / "engine",
    )
    check_call([*treadle, "convert", "--model", model, "--dtype=bfloat16", "--output-dir", checkpoint])
    plan = [f"--set=parallel_config.{size}=2" for size in ("world_size", "attn_tp_size")]
    check_call([*treadle, "build", "--checkpoint-dir", checkpoint, "--output-dir", engine, *plan])
    checks = [AGREEMENT, gates.KLDivergence(1)]  # Random weights take int8 far worse than trained ones.
    result = qualify(Treadle(engine, baseline=model), checks, reference=one_rank(model), task=SUMMARIES_ONLY)
    assert result.stages[0].name == "summarize"

    first, second = sorted(engine.glob("weights.rank*"))
    spare = first.rename(tmp_path / "spare")
    second.rename(first)
    spare.rename(second)
    result = qualify(Treadle(engine, baseline=model), [gates.KLDivergence(1)], task=SUMMARIES_ONLY, check=False)
    assert str(result.error).startswith("exit status 2"), "the engine was not refused"


@pytest.mark.slow
def test_a_plan_that_cannot_be_built_is_the_callers_mistake(qualify: Qualify, model: Path) -> None:
    with pytest.raises(UserError, match="attn_tp_size"):
        qualify(dataclasses.replace(grok(model), tp=9, launcher="treadle-run"), [gates.Rouge()], task=TASK)
