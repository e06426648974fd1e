"""The `treadle-run` command."""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import NoReturn

from treadle_common import command
from treadle_launcher import command_line, consolidate
from treadle_launcher.job import fill_standard_descriptors, launch
from treadle_launcher.outcome import PROGRAM
from treadle_launcher.planner import make_plan

_BAZEL_VARIABLES = (
    "BUILD_WORKSPACE_DIRECTORY",
    "JAVA_RUNFILES",
    "PYTHONPATH",
    "PYTHONSAFEPATH",
    "PYTHON_RUNFILES",
    "RUNFILES_DIR",
    "RUNFILES_MANIFEST_FILE",
    "RUNFILES_MANIFEST_ONLY",
)


def main() -> NoReturn:
    """Runs the command with this process's arguments."""
    fill_standard_descriptors()  # A script may print to a closed stdout, as it may under Python alone.
    command.run(PROGRAM, _run)


def _run(argv: list[str]) -> int:
    if argv[:1] == ["consolidate"] and not os.path.isfile("consolidate"):
        consolidate.run(argv[1:])
        return 0
    options, script_command = command_line.parse(argv, os.environ)
    plan = make_plan(script_command, options, environment=_without_bazel(os.environ))
    if options.dry_run:
        print(plan.describe())
        return 0
    outcome = launch(plan)
    if outcome.report:
        with contextlib.suppress(OSError):  # With nobody left to read it, the exit code still counts.
            print(outcome.report, file=sys.stderr, flush=True)
    return outcome.exit_code


def _without_bazel(environment: Mapping[str, str]) -> Mapping[str, str]:
    """The environment as it was before Bazel's stub, if that started us, put the launcher's import path in it."""
    path = environment.get("PYTHONPATH", "").split(os.pathsep)
    users_path = [entry for entry in path if ".runfiles/" not in entry + "/"]
    if users_path == path:
        return environment
    restored = {name: value for name, value in environment.items() if name not in _BAZEL_VARIABLES}
    if any(users_path):
        restored["PYTHONPATH"] = os.pathsep.join(users_path)
    return restored | {"PWD": os.getcwd()}
