"""TensorRT-LLM's fixtures, whose paths are strings as they are there, and `qualify`. Each imports what it needs."""

import contextlib
import os
import re
import shutil
import signal
import stat
import tempfile
import time
import tomllib
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import pytest

from treadle_qualify import options
from treadle_qualify.marks import unmet

if TYPE_CHECKING:
    from treadle_qualify.drivers.interface import Driver
    from treadle_qualify.gates import Gate
    from treadle_qualify.result import Result
    from treadle_qualify.task import Task
    from treadle_qualify.upstream.venv import Venv


class Qualify(Protocol):
    def __call__(
        self,
        engine: "Driver",
        gates: Sequence["Gate"],
        *,
        reference: "Driver | None" = None,
        task: "Task | None" = None,
        check: bool = True,
    ) -> "Result": ...


@pytest.fixture(scope="session")
def _qualify_workspace(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    if given := options.path(pytestconfig, "--workspace"):
        given.mkdir(parents=True, exist_ok=True)
        yield given
    else:
        # pytest keeps its last three temporary folders, and weights are too large for that.
        folder = tmp_path_factory.mktemp("workspace")
        yield folder
        shutil.rmtree(folder)


@pytest.fixture
def qualify(request: pytest.FixtureRequest, tmp_path: Path, _qualify_workspace: Path) -> Qualify:
    """Runs the pipeline on an engine and writes its report. Fails the test if a stage or a gate fails."""
    from treadle_qualify import dataset, pipeline
    from treadle_qualify.report import terminal
    from treadle_qualify.task import Task

    test = request.node.nodeid
    name = re.sub(r"[^\w.-]+", "_", request.node.name, flags=re.ASCII)[:100] + f"-{zlib.crc32(test.encode()):08x}"
    reports = options.path(request.config, "--output-dir") or os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR") or tmp_path
    runs = 0

    def run(
        engine: "Driver",
        gates: Sequence["Gate"],
        *,
        reference: "Driver | None" = None,
        task: Task | None = None,
        check: bool = True,
    ) -> "Result":
        nonlocal runs
        runs += 1
        result = pipeline.run(
            engine,
            gates,
            reference=reference,
            task=task or Task(),
            data=options.path(request.config, "--datasets-root") or dataset.SHIPPED,
            workspace=_qualify_workspace,
            output=Path(reports, name if runs == 1 else f"{name}-{runs}").absolute(),
            title=test,
        )
        request.node.user_properties.append(("report", str(result.output / "report.html")))
        if check and not result.passed:
            pytest.fail(terminal.summary(result), pytrace=False)
        print(terminal.summary(result))
        return result

    return run


@pytest.fixture(scope="session")
def llm_root(pytestconfig: pytest.Config) -> str:
    """$LLM_ROOT, the TensorRT-LLM checkout; else pytest's root folder."""
    if root := os.environ.get("LLM_ROOT"):
        return os.path.abspath(root)
    warnings.warn(f"LLM_ROOT is not set, so {pytestconfig.rootpath} is taken for it", stacklevel=1)
    return str(pytestconfig.rootpath)


@pytest.fixture(scope="session")
def llm_venv(_qualify_workspace: Path) -> "Venv":
    """Runs Python in this session's own folder of the workspace."""
    from treadle_qualify.upstream.venv import Venv

    return Venv(tempfile.mkdtemp(prefix=time.strftime("ws-%Y-%m-%d-%H-%M-%S-"), dir=_qualify_workspace))


@pytest.fixture
def cmodel_dir(llm_venv: "Venv") -> Iterator[str]:
    """A place for converted weights, which is not made, and is removed after the test."""
    folder = os.path.join(llm_venv.get_working_directory(), "cmodels")
    yield folder
    if os.path.exists(folder):
        shutil.rmtree(folder)


@pytest.fixture
def engine_dir(llm_venv: "Venv") -> str:
    """A place for engines, which is not made. An earlier test's are removed, or this test does not start."""
    folder = os.path.join(llm_venv.get_working_directory(), "engines")
    if os.path.exists(folder):
        shutil.rmtree(folder)
    return folder


@pytest.fixture(scope="session")
def llm_datasets_root(pytestconfig: pytest.Config) -> str:
    """--datasets-root, or else $LLM_MODELS_ROOT/datasets."""
    return str(options.path(pytestconfig, "--datasets-root") or _in_models_root("datasets"))


@pytest.fixture(scope="session")
def llm_rouge_root() -> str:
    """$LLM_MODELS_ROOT/rouge"""
    return _in_models_root("rouge")


class _TimeoutManager:
    """A list's TIMEOUT stops the test by itself, so this has only to say how much of it is left."""

    @property
    def remaining_timeout(self) -> float | None:
        return signal.getitimer(signal.ITIMER_REAL)[0] or None

    def timed_operation(self, phase_name: str = "operation") -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


@pytest.fixture
def timeout_manager() -> _TimeoutManager:
    """Has `remaining_timeout`, the seconds left of the test's TIMEOUT, and `timed_operation`."""
    return _TimeoutManager()


@pytest.fixture(scope="module")
def grok_code_root(llm_venv: "Venv", _qualify_workspace: Path) -> str:
    """A copy of $LLM_MODELS_ROOT/grok-github, xAI's code, that stages its files in the workspace."""
    copy = Path(llm_venv.get_working_directory(), "grok-github")
    shutil.copytree(
        _existing("xAI's grok-1 repository in $LLM_MODELS_ROOT", [_in_models_root("grok-github")]),
        copy,
        dirs_exist_ok=True,
    )
    for path in (copy, *copy.rglob("*")):  # A store of models is often read-only, and the copy has its modes.
        path.chmod(path.stat().st_mode | stat.S_IWUSR)
    loader = copy / "checkpoint.py"
    if loader.exists():
        # The path lands inside a string literal. The session's own folder would make each conversion's input new.
        escaped = str(_qualify_workspace).encode("unicode_escape").replace(b'"', b'\\"').replace(b"'", b"\\'")
        loader.write_bytes(loader.read_bytes().replace(b"/dev/shm", escaped))
    return str(copy)


def _in_models_root(name: str) -> str:
    from treadle_qualify.upstream.venv import llm_models_root

    return os.path.join(llm_models_root(), name)


def _existing(what: str, candidates: Sequence[str]) -> str:
    return next(filter(os.path.isdir, candidates), None) or unmet(what, f"no folder {candidates[0]}")


def _example_fixture(name: str, example: str) -> object:
    def fixture(llm_root: str) -> str:
        kinds = ("examples/models/core", "examples/models/contrib", "examples")
        return _existing(f"the {example} example in $LLM_ROOT", [f"{llm_root}/{kind}/{example}" for kind in kinds])

    fixture.__doc__ = f"The folder of the {example} example in $LLM_ROOT."
    return pytest.fixture(fixture, name=name, scope="module")


def _model_fixture(name: str, row: dict[str, Any]) -> object:
    def fixture(request: pytest.FixtureRequest) -> str:
        if (model := getattr(request, "param", row.get("default"))) is None:
            pytest.fail(f"{name} needs a model's name, through parametrize(..., indirect=True)", pytrace=False)
        known = row.get("folders", {}).get(model)
        folders = [known] if known else [os.path.join(parent, model) for parent in row.get("inside", [""])]
        return _existing(f"{model} in $LLM_MODELS_ROOT", list(map(_in_models_root, folders)))

    fixture.__doc__ = f"A model's folder in $LLM_MODELS_ROOT, for {', '.join(row['families'])}."
    return pytest.fixture(fixture, name=name, scope="module")


_TABLE = tomllib.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))
globals().update({name: _example_fixture(name, example) for name, example in _TABLE["examples"].items()})
globals().update({name: _model_fixture(name, row) for name, row in _TABLE["models"].items()})
