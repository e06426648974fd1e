"""The pytest hooks. They do nothing to a project that uses none of the plugin's marks, fixtures or options."""

import importlib.machinery
import os
import re
import signal
import sys
import types
from collections.abc import Generator
from pathlib import Path

import pytest

from treadle_qualify import marks, options

_SKIPPED_FILES = pytest.StashKey[list[Path]]()
_LIST_OPTIONS = ("--test-list", "--test-db-match", "--waives-file", "--regexp")


class _Defs:
    """Finds and loads TensorRT-LLM's `defs` modules. It is the last finder, so a project's own modules come first."""

    _KNOWN = ("defs", "defs.ci_profiler", "defs.common", "defs.conftest", "defs.trt_test_alternative")

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        package = sys.modules.get("defs") if name.startswith("defs.") else None
        if name in self._KNOWN or getattr(package, "__loader__", None) is self:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        from treadle_qualify.upstream import defs

        defs.fill(module)


sys.meta_path.append(_Defs())  # At import, because a conftest may want them before any hook is called.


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


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if report.skipped:
        collector.config.stash.setdefault(_SKIPPED_FILES, []).append(collector.path)
    return report


@pytest.hookimpl(tryfirst=True)  # Before -k and -m, which hide tests that a list may name.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not any(options.value(config, option) for option in _LIST_OPTIONS):
        return
    from treadle_common.errors import UserError
    from treadle_qualify.lists import selection

    try:
        chosen = selection.choose(config, items, config.stash.get(_SKIPPED_FILES, []))
    except UserError as error:
        items.clear()
        raise pytest.UsageError(error) from None
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = chosen


def pytest_runtest_setup(item: pytest.Item) -> None:
    marks.check(item)


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
def pytest_runtest_setup_of_fixtures(item: pytest.Item) -> Generator[None, object, object]:
    try:
        return (yield)
    except pytest.FixtureLookupError as error:
        defs = sys.modules.get("treadle_qualify.upstream.defs")
        if defs and re.search(rb"^(from|import) defs\b", item.path.read_bytes(), re.MULTILINE):
            raise defs.lacking(f"fixture {error.argname}") from None
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    if not (minutes := item.stash.get(options.MINUTES, None)):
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
