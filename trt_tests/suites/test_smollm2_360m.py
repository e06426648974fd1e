"""SmolLM2-360M as two data-parallel replicas under mpirun. Answers that came back out of order would fail."""

import dataclasses

from suites import smollm2
from treadle_qualify import Treadle, gates, unmet
from treadle_qualify.drivers.launch import find_mpirun
from treadle_qualify.fixtures import Qualify


def test_two_replicas_under_mpirun(qualify: Qualify) -> None:
    if not find_mpirun():
        unmet("Open MPI's mpirun", "none on PATH or in MPIRUN")
    engine = Treadle(smollm2.folder("360M"), quant="int8", dp=2, launcher="mpirun", threads=1)
    qualify(engine, [gates.Rouge(15), gates.WrongArticle()], task=dataclasses.replace(smollm2.TASK, samples=16))
