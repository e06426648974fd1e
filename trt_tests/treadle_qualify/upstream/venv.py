"""`llm_venv`, which is not a virtual environment but the `python3` on PATH, and the calls that take one."""

import os
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle_qualify.upstream.calls import Word, check_call, check_output

ACCURACY_BYPASSES = ("INTEGRATION_TEST", "PYTHONOPTIMIZE")
"""With either variable, summarize.py passes without looking at the score."""

Environment = Mapping[str, str] | None


def llm_models_root() -> str:
    return os.path.abspath(os.environ.get("LLM_MODELS_ROOT") or "/scratch.trt_llm_data/llm-models")


def python() -> str:
    return shutil.which("python3") or sys.executable


class Venv:
    def __init__(self, working_directory: str) -> None:
        self._working_directory = working_directory
        self._new_env = dict(os.environ)  # Upstream's tests read it.

    def get_working_directory(self) -> str:
        return self._working_directory

    def set_working_directory(self, working_directory: str) -> None:
        self._working_directory = working_directory

    def run_cmd(
        self,
        args: Sequence[Word],
        caller: Callable[..., Any] = check_call,
        env: Environment = None,
        print_script: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Runs Python with these arguments, and with `env` added to the present variables."""
        bypasses = ACCURACY_BYPASSES if "--check_accuracy" in args else ()
        environment = {name: value for name, value in {**os.environ, **(env or {})}.items() if name not in bypasses}
        return caller([python(), *args], env=environment, **kwargs)

    def run_raw(self, script: str, caller: Callable[..., Any] = check_call, **kwargs: Any) -> Any:
        with tempfile.NamedTemporaryFile("w", suffix=".py", dir=self._working_directory, encoding="utf-8") as file:
            file.write(script)
            file.flush()
            kwargs.setdefault("cwd", self._working_directory)
            return self.run_cmd([file.name], caller, **kwargs)

    def run(self, body: str, caller: Callable[..., Any] = check_call, **kwargs: Any) -> Any:
        """Runs Python source, which may be indented."""
        return self.run_raw(textwrap.dedent(body), caller, **kwargs)

    def run_output(self, body: str, **kwargs: Any) -> str:
        return str(self.run(body, check_output, **kwargs)).strip()


def venv_check_call(venv: Venv, cmd: Sequence[Word], env: Environment = None, **kwargs: Any) -> None:
    venv_mpi_check_call(venv, [], cmd, env=env, **kwargs)


def venv_check_output(venv: Venv, cmd: Sequence[Word], env: Environment = None, **kwargs: Any) -> str:
    return venv_mpi_check_output(venv, [], cmd, env, **kwargs)


def venv_mpi_check_call(venv: Venv, mpi_cmd: Sequence[Word], python_cmd: Sequence[Word], **kwargs: Any) -> None:
    """Runs `mpi_cmd`, Python and `python_cmd` as one command, in the workspace."""
    venv.run_cmd(python_cmd, caller=_under(mpi_cmd, venv, check_call), **kwargs)


def venv_mpi_check_output(
    venv: Venv, mpi_cmd: Sequence[Word], python_cmd: Sequence[Word], env: Environment = None, **kwargs: Any
) -> str:
    return str(venv.run_cmd(python_cmd, caller=_under(mpi_cmd, venv, check_output), env=env, **kwargs))


def _under(launcher: Sequence[Word], venv: Venv, caller: Callable[..., Any]) -> Callable[..., Any]:
    return lambda command, **kwargs: caller([*launcher, *command], **kwargs | {"cwd": venv.get_working_directory()})
