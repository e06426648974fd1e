"""ISOLATION: a line's tests run in a pytest process of their own, whose reports this one gives as its own."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from treadle_qualify.upstream.calls import call

GROUP = pytest.StashKey[str]()
_FOLDER = "TREADLE_QUALIFY_ISOLATED"  # Tells the inner process where its tests are listed, and where its reports go.
_QUOTED_CHARACTERS = 2000


def prepare(config: pytest.Config, items: list[pytest.Item]) -> list[pytest.Item]:
    """The items that this process is to report."""
    if folder := os.environ.pop(_FOLDER, None):
        config.pluginmanager.register(_Inner(config, Path(folder, "reports")))
        wanted = set(json.loads(Path(folder, "tests").read_text()))
        return [item for item in items if item.nodeid in wanted]
    if any(GROUP in item.stash for item in items):
        config.pluginmanager.register(_Outer())
    return items


class _Inner:
    def __init__(self, config: pytest.Config, file: Path) -> None:
        self._config, self._file = config, file

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with self._file.open("a") as file:
            print(json.dumps(data, default=str), file=file)


class _Outer:
    def __init__(self) -> None:
        self._reports: dict[str, list[pytest.TestReport]] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if GROUP not in item.stash:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        # The test before this one left up the fixtures that the two share.
        item.session._setupstate.teardown_exact(None)
        if item.nodeid not in self._reports:
            # One of xdist's workers cannot know which other tests it will be given.
            others = [item] if hasattr(item.config, "workerinput") else item.session.items
            self._run(item.config, [other for other in others if other.stash.get(GROUP, None) == item.stash[GROUP]])
        for report in self._reports[item.nodeid]:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        with tempfile.TemporaryDirectory(prefix="isolated-") as name:
            folder = Path(name)
            (folder / "tests").write_text(json.dumps([item.nodeid for item in items]))
            (folder / "reports").touch()
            own = [f"--basetemp={folder / 'tmp'}", "--maxfail=0", *["-n0"] * config.pluginmanager.has_plugin("xdist")]
            with (folder / "log").open("w") as log:
                command = [sys.executable, "-m", "pytest", *config.invocation_params.args, *own]
                environment = os.environ | {_FOLDER: name}
                status = call(command, cwd=config.invocation_params.dir, env=environment, stdout=log, stderr=log)
            said = (folder / "log").read_text(errors="replace")[-_QUOTED_CHARACTERS:]
            lines = (folder / "reports").read_text().splitlines()
        reports = [config.hook.pytest_report_from_serializable(config=config, data=json.loads(line)) for line in lines]
        for report in reports:
            if isinstance(report.longrepr, list):  # A skip's is a tuple, which JSON lacks.
                report.longrepr = tuple(report.longrepr)
        for item in items:
            mine = self._reports[item.nodeid] = [report for report in reports if report.nodeid == item.nodeid]
            if not any(report.when == "teardown" for report in mine):
                why = f"its isolated process ended with status {status} before it had finished:\n{said}"
                mine.append(pytest.TestReport(item.nodeid, item.location, {}, "failed", why, "call"))
                mine.append(pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "teardown"))
