"""The pytest hooks. They do nothing to a project that uses none of the plugin's marks, fixtures or options."""

import os
import re
import signal
from collections.abc import Generator

import pytest

from treadle_qualify import marks, options

_MINUTES = pytest.StashKey[float]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # If a conftest asked for the plugin, the hook below has been called already.
    if any(name.endswith("conftest.py") for name, _ in pluginmanager.list_name_plugin()):
        options.add(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> Generator[None, object, object]:
    result = yield
    options.add(parser, args)
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for line in marks.DECLARATIONS:
        config.addinivalue_line("markers", line)
    if (output := options.path(config, "--output-dir")) and not config.getoption("xmlpath", None):
        config.option.xmlpath = str(output / "results.xml")
    if options.value(config, "--require-hardware") or os.environ.get("TREADLE_REQUIRE_HARDWARE") == "1":
        config.pluginmanager.register(_RequireHardware())


@pytest.hookimpl(tryfirst=True)  # Before -k and -m, which hide tests that a list may name.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not any(options.value(config, option) for option in ("--test-list", "--waives-file", "--regexp")):
        return
    from treadle_common.errors import UserError

    try:
        chosen = _choose(config, items)
    except UserError as error:
        items.clear()
        raise pytest.UsageError(error) from None
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = chosen


def _choose(config: pytest.Config, items: list[pytest.Item]) -> list[pytest.Item]:
    from treadle_qualify import selection

    index, prefix = selection.Index(items), options.value(config, "--test-prefix")
    entries = []
    if test_list := options.path(config, "--test-list"):
        entries = selection.read(test_list, prefix)
        items = index.select(entries)
    if waives := options.path(config, "--waives-file"):
        entries += selection.read(waives, prefix)
    for entry in entries:
        if item := index.find(entry):
            reason = entry.argument or entry.where
            if entry.action == "SKIP":
                item.add_marker(pytest.mark.skip(reason=reason))
            elif entry.action in ("XFAIL", "UNSTABLE"):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=False))
            elif entry.action == "TIMEOUT":
                item.stash[_MINUTES] = float(entry.argument)
    try:
        pattern = re.compile(options.value(config, "--regexp") or "")
    except re.error as error:
        raise pytest.UsageError(f"--regexp is not a regular expression: {error}") from None
    return [item for item in items if pattern.search(item.nodeid)]


def pytest_runtest_setup(item: pytest.Item) -> None:
    marks.check(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    if not (minutes := item.stash.get(_MINUTES, None)):
        return (yield)
    # An exception, and not an exit, so that commands are stopped and fixtures are torn down.
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"ran past its TIMEOUT of {minutes:g} minutes"))
    signal.setitimer(signal.ITIMER_REAL, minutes * 60)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.excinfo and isinstance(call.excinfo.value, marks.Unmet) and isinstance(report.longrepr, tuple):
        # The skip is reported at the test, and not at the line of the plugin that raised it.
        file, line, _ = item.reportinfo()
        report.longrepr = (os.fspath(file), (line or 0) + 1, f"Skipped: {call.excinfo.value.msg}")
    return report


class _RequireHardware:
    def __init__(self) -> None:
        self._passed = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # The last word, so that an xfail cannot excuse it.
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and isinstance(call.excinfo.value, marks.Unmet):
            report.outcome = "failed"
            report.longrepr = f"{call.excinfo.value.msg} (--require-hardware)"
            vars(report).pop("wasxfail", None)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._passed |= report.when == "call" and report.passed

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        runs_tests = not config.getoption("collectonly") and not hasattr(config, "workerinput")
        if runs_tests and session.exitstatus == pytest.ExitCode.OK and not self._passed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            if terminal := config.pluginmanager.get_plugin("terminalreporter"):
                terminal.write_line("\n--require-hardware: no test passed, so the run fails", red=True)
