"""A share of the tests that need a GPU, reported one by one."""

import functools
import os
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.jobs import Link

ROOT = Path(__file__).resolve().parents[3]
_ERROR_CHARACTERS = 6000


def run_tests(share: int, shares: int, done: int, link: Link) -> None:
    """Takes every `shares`th test, but for the first `done` of those."""
    os.chdir(ROOT)
    # Collecting the other files would need the CPU's kernels, and packages that a GPU machine may lack.
    paths = ["npu/tests/backends/conformance", "npu/tests/backends/cuda", *sorted(ROOT.glob("*/tests/test_gpu.py"))]
    marks = "(gpu or multi_gpu)" if torch.cuda.device_count() > 1 else "gpu and not multi_gpu"
    arguments = ["-qq", "--no-summary", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    arguments += ["-m", f"{marks} and not trtllm"]
    code = pytest.main([*arguments, *map(str, paths)], plugins=[_Share(share, shares, done, link)])
    if code in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        link.report("error", text=f"pytest ended with {code!r}")


def _urgency(item: pytest.Item) -> tuple[bool, ...]:
    """bfloat16 is what a GPU runs, and an operator's failure says more than a model's."""
    name = item.nodeid
    is_first = "bfloat16" in name or "backends/cuda/" in name
    return not is_first, "-float16" not in name, "test_models" in name


class _Share:
    def __init__(self, share: int, shares: int, done: int, link: Link) -> None:
        self._share, self._shares, self._done, self._link = share, shares, done, link
        self._has_failed = False

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self._link.report("collected", count=len(items))
        items[:] = sorted(items, key=_urgency)[self._share :: self._shares][self._done :]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._link.report("test", name=report.nodeid, outcome="failed", text=report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._has_failed |= report.failed
            text = report.longreprtext[-_ERROR_CHARACTERS:]
            self._link.report("test", name=report.nodeid, outcome=report.outcome, text=text, seconds=report.duration)

    def pytest_runtest_logfinish(self) -> None:
        self._done += 1
        if self._has_failed and torch.cuda.is_initialized():
            try:
                torch.randn(1, device="cuda").item()
            except RuntimeError:
                self._link.follow_with(functools.partial(run_tests, self._share, self._shares, self._done))
                pytest.exit("the device has faulted")
