"""Receiving the launcher's signals as a queue, for the length of one launch."""

import collections
import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from treadle_common.errors import UserError

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)

_TYPED = {signal.SIGINT, signal.SIGQUIT}
_SI_KERNEL = 0x80


class Signals:
    """Takes over the handlers while entered. Outside the main thread, where Python allows none, it receives nothing.

    Attributes:
      stopping: the signals that ask the job to end.
      stop: the first signal that asked the job to end.
      impatient: whether Ctrl-C has followed it.
      typed: whether Ctrl-C has gone straight to a rank that shares the terminal.
    """

    def __init__(self, also_stopping: tuple[int, ...] = ()) -> None:
        self.stopping = {*_STOPPING, *also_stopping}
        self.stop: int | None = None
        self.impatient = self.typed = False
        self._received: collections.deque[int] = collections.deque()
        self._handlers = contextlib.ExitStack()
        self._sharing_terminal = False

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in {*self.stopping, *FORWARDED, signal.SIGTSTP, signal.SIGWINCH}:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    previous = signal.signal(number, lambda number, _: self._received.append(number))
                    self._handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()

    def take(self) -> list[int]:
        """The signals that have come since the last call."""
        while self._sharing_terminal and (info := signal.sigtimedwait(_TYPED, 0)):
            if info.si_code == _SI_KERNEL:
                self.typed = True
            else:
                self._received.append(info.si_signo)
        taken = [self._received.popleft() for _ in range(len(self._received))]
        for number in taken:
            if number in self.stopping:
                # Only Ctrl-C hurries: schedulers and timeout(1) send SIGTERM twice, and mean it once.
                self.impatient |= self.stop is not None and number == signal.SIGINT
                self.stop = self.stop or number
        return taken

    @contextlib.contextmanager
    def sharing_terminal(self) -> Iterator[None]:
        """Leaves keys such as Ctrl-C to a rank in the launcher's process group, which gets them from the terminal.

        A handler cannot see who sent a signal, so these are blocked and fetched instead.
        """
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, _TYPED)
        self._sharing_terminal = True
        try:
            yield
        finally:
            self.take()
            self._sharing_terminal = False
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def named(names: str | None) -> tuple[int, ...]:
    """Those of `--signals-to-handle`."""
    catchable = {each.name: each for each in signal.Signals if each not in (signal.SIGKILL, signal.SIGSTOP)}
    try:
        return tuple(catchable[name.upper()] for name in (names or "").replace(",", " ").split())
    except KeyError as error:
        raise UserError(f"--signals-to-handle: {error} is no signal that can be handled; write SIGUSR1, say") from error


def suspend() -> None:
    """Stops the launcher as Ctrl-Z would have, and returns when it is continued."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
