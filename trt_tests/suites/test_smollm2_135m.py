"""SmolLM2-135M on one rank: int8 passes every gate, and each broken engine fails."""

import dataclasses
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from suites import faults, smollm2
from treadle_qualify import Job, Measurement, OpenAIServer, Treadle, gates
from treadle_qualify.fixtures import Qualify

GATES = [gates.Rouge(15), gates.WrongArticle(), gates.Paired(), gates.KLDivergence(), gates.Perplexity()]
# A broken model needs fewer samples to give itself away.
SHORT = dataclasses.replace(smollm2.TASK, samples=8, sampling_prompt=None)


@dataclass
class Once:
    """Runs an engine for the first test that asks, and gives later ones the same answers."""

    engine: Treadle
    measurement: Measurement | None = None

    def __str__(self) -> str:
        return str(self.engine)

    def run(self, job: Job) -> Measurement:
        self.measurement = self.measurement or self.engine.run(job)
        return self.measurement


@pytest.fixture(scope="module")
def model() -> Path:
    return smollm2.folder("135M")


@pytest.fixture(scope="module")
def int8(model: Path) -> Once:
    return Once(Treadle(model, quant="int8", threads=1))


def test_int8_passes(qualify: Qualify, model: Path, int8: Once) -> None:
    result = qualify(int8, GATES, reference=Treadle.float32(model, threads=1), task=smollm2.TASK)
    assert result.engine
    # Limits that no load on the machine could reach: this shows that the gate has figures, and does not time anything.
    assert [gates.Speed(ratio).judge(result.engine, result.reference).passed for ratio in (1e-3, 1e3)] == [True, False]


def test_the_server_gives_the_same_answers(qualify: Qualify, model: Path, int8: Once) -> None:
    """Which also shows that both drivers deliver the prompts as they are."""
    serve = [sys.executable, "-m", "treadle.cli.main", "serve", f"--model={model}", "--threads=1", "--port={port}"]
    checks = [gates.Rouge(15), gates.Agreement(1), gates.Perplexity(most=60)]
    qualify(OpenAIServer(command=serve), checks, reference=int8, task=smollm2.TASK)


@pytest.mark.slow
@pytest.mark.parametrize("damaged", [False, True])
def test_a_servers_divergence(qualify: Qualify, model: Path, tmp_path: Path, damaged: bool) -> None:
    served = faults.swapped_shards(model, tmp_path / "swapped", ranks=3) if damaged else model
    serve = [sys.executable, "-m", "treadle.cli.main", "serve", f"--model={served}", "--threads=1", "--port={port}"]
    task = dataclasses.replace(SHORT, samples=2, max_new_tokens=2)
    reference = Treadle.float32(model, threads=1)
    result = qualify(OpenAIServer(command=serve), [gates.KLDivergence()], reference=reference, task=task, check=False)
    assert (result.error, result.passed) == (None, not damaged)
    assert result.verdicts[0].value


@pytest.mark.parametrize("fault", ["wrong_rope_base", "swapped_shards"])
def test_a_damaged_model_fails(qualify: Qualify, model: Path, tmp_path: Path, fault: str) -> None:
    copy = tmp_path / fault
    if fault == "wrong_rope_base":
        faults.wrong_rope_base(model, copy)
    else:
        faults.swapped_shards(model, copy, ranks=3)
    engine = Treadle(copy, convert=False, baseline=model, threads=1)
    result = qualify(engine, [gates.KLDivergence(), gates.Perplexity()], task=SHORT, check=False)
    assert result.failed_gates == ["KL divergence", "perplexity ratio"], result.error
    assert all(verdict.value for verdict in result.verdicts)


def test_a_nan_fails(qualify: Qualify, model: Path, tmp_path: Path) -> None:
    engine = Treadle(faults.one_nan(model, tmp_path / "nan"), convert=False, threads=1)
    result = qualify(engine, [gates.Rouge(15)], task=dataclasses.replace(SHORT, samples=2), check=False)
    assert not result.passed
    assert "not finite" in str(result.error)
