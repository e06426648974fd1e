"""A random Grok on one GPU, which needs no downloaded weights. It must agree with the CPU."""

from pathlib import Path

import pytest

from suites import tiny_grok
from treadle_qualify import Task, Treadle, gates
from treadle_qualify.fixtures import Qualify


@pytest.mark.gpu
def test_a_gpu_agrees_with_the_cpu(qualify: Qualify, tmp_path_factory: pytest.TempPathFactory) -> None:
    model: Path = tiny_grok.write(tmp_path_factory.mktemp("tiny grok"))
    engine = Treadle(model, quant="none", dtype="float32", device="cuda")
    task = Task(prompt="{article}", samples=16, max_new_tokens=8)
    qualify(engine, [gates.Agreement(0.75)], reference=Treadle.float32(model), task=task)
