"""A real mixture of experts, split over two ranks and held to its float32 run."""

import dataclasses

import pytest

from suites import smollm2
from treadle_qualify import Treadle, gates
from treadle_qualify.fixtures import Qualify

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.slow
@pytest.mark.skip_less_host_memory(10000)
def test_two_ranks(qualify: Qualify) -> None:
    checks = [gates.Rouge(15), gates.WrongArticle(), gates.Paired()]
    task = dataclasses.replace(smollm2.TASK, samples=16)
    qualify(Treadle(MODEL, quant="int8", tp=2, threads=1), checks, reference=Treadle.float32(MODEL), task=task)
