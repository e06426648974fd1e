"""Finding the interpreter and the script, so that a mistake in either is one message and not one for each rank."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from treadle_common.errors import UserError
from treadle_launcher.options import Options

_NOT_FOUND = 3

# Runs in the ranks' interpreter. Importing a parent package may take seconds, so it is the last resort.
_FIND_MODULE = f"""
import importlib.machinery, importlib.util, sys
top, *rest = sys.argv[1].split(".")
spec = importlib.util.find_spec(top)
if not spec:
    sys.exit({_NOT_FOUND})
for name in rest:
    spec = spec and importlib.machinery.PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
try:
    sys.exit(0 if spec or importlib.util.find_spec(sys.argv[1]) else {_NOT_FOUND})
except ModuleNotFoundError as error:
    sys.exit({_NOT_FOUND} if (sys.argv[1] + ".").startswith(str(error.name) + ".") else 0)
"""


def resolve(
    command: Sequence[str], options: Options, environment: Mapping[str, str]
) -> tuple[str | None, tuple[str, ...]]:
    """Returns the interpreter, if there is one, and the rest of the ranks' command line."""
    if not command:
        raise UserError("name a script to run; see --help")
    script, *arguments = command
    if options.no_python and not options.run_path:
        program = _executable(script, environment) or _executable(os.path.join(".", script), environment)
        if not program:
            raise UserError(f"cannot run {script}: it is not an executable file, here or on PATH")
        return None, (program, *arguments)
    interpreter = _interpreter(options, environment)
    if options.module and not options.run_path:
        _check_module(script, interpreter, environment)
        return interpreter, ("-m", script, *arguments)
    if not os.path.exists(script):
        raise UserError(f"cannot find the script {script} from {os.getcwd()}; for a module, use -m")
    if os.path.isdir(script) and not os.path.exists(os.path.join(script, "__main__.py")):
        raise UserError(f"{script} is a folder with no __main__.py; name a script")
    return interpreter, (os.path.join(".", script) if script.startswith("-") else script, *arguments)


def _interpreter(options: Options, environment: Mapping[str, str]) -> str:
    active = environment.get("VIRTUAL_ENV")
    for source, name in (
        ("--python", options.python),
        ("PYTHON_EXEC", environment.get("PYTHON_EXEC")),
        ("VIRTUAL_ENV", active and os.path.join(active, "bin", "python")),
    ):
        if name:
            if found := _executable(os.path.expanduser(name), environment):
                return os.path.abspath(found)
            raise UserError(f"cannot run {name}, the interpreter that {source} names")
    return sys.executable


def _executable(name: str, environment: Mapping[str, str]) -> str | None:
    return shutil.which(name, path=environment.get("PATH"))


def _check_module(module: str, interpreter: str, environment: Mapping[str, str]) -> None:
    if all(module.split(".")):
        try:
            search = subprocess.run(
                [interpreter, "-c", _FIND_MODULE, module], env=environment, input=b"", capture_output=True
            )
        except OSError as error:
            raise UserError(f"cannot run {interpreter}: {error.strerror}") from error
        if search.returncode != _NOT_FOUND:
            return
    raise UserError(f"{interpreter} finds no module named {module!r} from {os.getcwd()}")
