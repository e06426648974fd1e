"""Loads a command's model, on all its ranks. The command's own code goes on only in rank 0."""

import atexit
import contextlib
import gc
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from treadle.distributed.membership import find_membership
from treadle.runtime.settings import Settings
from treadle_common import host, stopping
from treadle_common.errors import TreadleError, UserError

if TYPE_CHECKING:
    from treadle.runtime.executor import Executor
    from treadle.runtime.runtime import Runtime

T = TypeVar("T")

_LEAST_RANK_BYTES = 200_000_000  # What importing torch takes.
_STOP_SECONDS = 5
# Rank 0 does get standard input, unless this process has had to read it.
_PIPE = re.compile(r"(?<=[\0=])/(?:dev|proc/self)/fd/\d+|(?:recipe|flagfile)[\0=]/dev/stdin")


def load(settings: Settings, grace: float = 0, generates: bool = True) -> "Runtime":
    """Returns in rank 0 alone. A process on its own starts the ranks, and any other rank loads and follows.

    `grace` is how long rank 0 may go on working after SIGTERM. With `generates`, a model that only pools is refused.
    """
    stopping.terminate_at_once()  # There is no file to remove, and a rank may wait in a collective for any time.
    if (world_size := settings.plan.world_size) > 1:
        if (membership := find_membership()) is None:
            _start(world_size, grace)
        if membership.rank:
            _follow(settings, membership.is_local)
    runtime = _runtime(settings)
    if generates:
        runtime.check_generates()
    if runtime.executor:
        atexit.register(_dismiss, runtime.executor)
    return runtime


def load_with_input(settings: Settings, read: Callable[[], T]) -> tuple["Runtime", T]:
    """Reads first, so that bad input is refused at once; but with several ranks, only rank 0 may read a pipe."""
    if settings.plan.world_size > 1:
        return load(settings), read()
    given = read()
    return load(settings), given


def _runtime(settings: Settings) -> "Runtime":
    # Importing torch makes a mass of objects that live for ever, and the collector would walk them again and again.
    gc.disable()
    try:
        from treadle.runtime.runtime import Runtime  # A process that only starts ranks need not wait for torch.
    finally:
        gc.freeze()
        gc.enable()
    return Runtime(settings)


def _dismiss(executor: "Executor") -> None:
    with contextlib.suppress(TreadleError):
        executor.tell("exit")


def _start(world_size: int, grace: float) -> NoReturn:
    import treadle_launcher  # One rank needs none of it.

    if pipe := _PIPE.search("\0".join(sys.argv)):
        raise UserError(f"the ranks cannot read {pipe[0].rpartition(chr(0))[2]}, a pipe of this process; use a file")
    if world_size * _LEAST_RANK_BYTES > host.available_memory():
        raise UserError(
            f"this machine has too little memory for {world_size} ranks; "
            "lower world_size, or start the command on several machines with treadle-run, mpirun or srun"
        )
    options = treadle_launcher.Options(
        accelerator="cpu",  # Only counts processes. Each rank opens its own device, and says so if it cannot.
        devices=str(world_size),
        num_nodes=1,
        module=True,
        python=sys.executable,
        prefix="others",
        shutdown_timeout=grace + _STOP_SECONDS,
    )
    environment = {**os.environ, "PYTHONSAFEPATH": "1"}  # Or a file in the user's folder could hide a package.
    plan = treadle_launcher.make_plan(["treadle.cli.main", *sys.argv[1:]], options, environment=environment)
    outcome = treadle_launcher.launch(plan)
    # A user's mistake has had its line from rank 0.
    if outcome.failed_rank is not None and (outcome.failed_rank, outcome.exit_code) != (0, UserError.exit_code):
        print(outcome.report, file=sys.stderr)
    sys.exit(outcome.exit_code)


def _follow(settings: Settings, is_local: bool) -> NoReturn:
    from treadle.distributed.ranks import SharedError

    logging.getLogger("treadle").setLevel(logging.ERROR)
    try:
        executor = _runtime(settings).executor
    except TreadleError as error:
        if isinstance(error.__cause__, SharedError):
            sys.exit(0)  # Rank 0 reports it, and must not be stopped before it has.
        raise
    assert executor
    # When to stop is for rank 0 to say, since it may have requests to finish. Its death ends the wait too.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    try:
        executor.follow()
    except TreadleError:
        if is_local and not executor.ranks.watch.has_given_up:
            sys.exit(1)  # A rank has ended, and whatever started the ranks says which.
        raise
    sys.exit(0)
