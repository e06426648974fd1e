"""A driver's tools: timed stages, and commands with a time limit, logs and no shell."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from treadle_common.errors import TreadleError, UserError
from treadle_qualify import cache, processes
from treadle_qualify.task import Task
from treadle_qualify.upstream.venv import ACCURACY_BYPASSES

_POLL_SECONDS = 0.02
_QUOTED_LINES = 15


@dataclass
class Stage:
    name: str
    seconds: float = 0
    commands: list[str] = field(default_factory=list)
    reused: bool = False
    error: str | None = None


class Command:
    """A running command, whose output goes to two log files. Its stderr is also shown, for the progress that it has.

    Attributes:
      stdout, stderr: the lines so far.
    """

    def __init__(self, process: processes.Process, logs: tuple[Path, Path]) -> None:
        self._process = process
        self._logs = logs
        self._read = [0, 0]
        self.stdout: list[str] = []
        self.stderr: list[str] = []

    def poll(self) -> int | None:
        """Waits a moment, takes in new output, and returns the exit status if there is one."""
        ended = self._process.wait(_POLL_SECONDS)
        for index, lines in enumerate((self.stdout, self.stderr)):
            with self._logs[index].open("rb") as log:
                log.seek(self._read[index])
                new = log.read()
            # A progress bar ends its lines with a carriage return.
            whole = len(new) if ended else max(new.rfind(b"\n"), new.rfind(b"\r") if index else -1) + 1
            self._read[index] += whole
            text = new[:whole].decode(errors="replace")
            if text:
                lines += text.removesuffix("\n").split("\n")
            if index:
                print(text, end="", file=sys.stderr, flush=True)
        return self._process.returncode

    @property
    def output(self) -> str:
        return "\n".join(self.stdout)

    def failure(self, what: str) -> TreadleError:
        said = [line.strip() for line in self.stderr or self.stdout if line.strip()]
        return TreadleError("\n".join([what, *(line[-500:] for line in said[-_QUOTED_LINES:])]))


@dataclass(kw_only=True)
class Job:
    """One engine's part of a run.

    Attributes:
      task: what to ask. A reference's has no sampling prompt.
      articles, prompts: each sample's article, and the prompt that holds it.
      wants_perplexity: whether a gate needs perplexity or KL divergence.
      contexts: texts after which a gate needs the likeliest next tokens, if it does.
      folder: for scratch files, removed after the run. Commands start here.
    """

    task: Task
    articles: Sequence[str]
    prompts: Sequence[str]
    wants_perplexity: bool
    contexts: Sequence[str] = ()
    folder: Path
    _label: str
    _stages: list[Stage]
    _logs: Path
    _cache: Path

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Times the block, and files its commands and its error under that name."""
        stage, start = Stage(self._label + name), time.monotonic()
        self._stages.append(stage)
        print(f"== {stage.name}", file=sys.stderr, flush=True)
        try:
            yield
        except BaseException as error:
            stage.error = describe(error)
            raise
        finally:
            stage.seconds = time.monotonic() - start

    def call(self, command: Sequence[str], *, mistake_status: int | None = None) -> Command:
        """Runs a command of the present stage to its end, which must be a good one and come in time.

        `mistake_status` is how the command says that its input was wrong, with the cause after "error: ".
        """
        deadline = time.monotonic() + self.task.timeout
        with self.start(command) as running:
            while (status := running.poll()) is None:
                if time.monotonic() > deadline:
                    raise running.failure(f"stopped at the time limit of {self.task.timeout:g} s")
        if status == mistake_status and (said := [line for line in running.stderr if line.strip()]):
            start = max((index for index, line in enumerate(said) if "error: " in line), default=-1)
            raise UserError("\n".join(said[start:]).split("error: ", 1)[-1])
        if status:
            raise running.failure(f"exit status {status}" if status > 0 else f"killed by signal {-status}")
        return running

    @contextlib.contextmanager
    def start(self, command: Sequence[str], folder: Path | None = None) -> Iterator[Command]:
        """Starts a command, such as a server, that is stopped with all its descendants at the end of the block."""
        stage = self._stages[-1]
        stage.commands.append(processes.shown(command))
        number = sum(len(earlier.commands) for earlier in self._stages)
        name = f"{number}-" + "".join(letter if letter.isalnum() else "-" for letter in stage.name)
        logs = (self._logs / f"{name}.stdout.log", self._logs / f"{name}.stderr.log")
        environment = {name: value for name, value in os.environ.items() if name not in ACCURACY_BYPASSES}
        with contextlib.ExitStack() as stack:
            null = stack.enter_context(open(os.devnull, "rb")).fileno()
            output, errors = (stack.enter_context(log.open("wb")).fileno() for log in logs)
            try:
                started = processes.started(command, environment, folder or self.folder, (null, output, errors))
                process = stack.enter_context(started)
            except OSError as error:
                raise UserError(f"cannot start {command[0]}: {error.strerror}") from error
            yield Command(process, logs)

    def convert(self, inputs: Sequence[Path], settings: object, make: Callable[[Path], object]) -> Path:
        """The folder that `make` fills, or an earlier run's if the inputs' contents and `settings` were the same."""
        with self.stage("convert"):
            folder, self._stages[-1].reused = cache.produce(self._cache, inputs, settings, make)
        return folder


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, TreadleError) else f"{type(error).__name__}: {error}".removesuffix(": ")
