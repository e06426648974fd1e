"""Turns the signals that stop a command into exceptions, raised where they can be neither lost nor disguised."""

import os
import signal
import sys
from types import FrameType
from typing import Any, NoReturn

_TERMINATING = (signal.SIGTERM, signal.SIGHUP)


class Terminated(BaseException):
    """Is to SIGTERM and SIGHUP what KeyboardInterrupt is to Ctrl-C. Its argument is the signal."""


def install() -> None:
    """For the rest of the calling function. A signal that the parent ignores, as nohup does, stays ignored."""
    caller, report = sys._getframe(1), sys.unraisablehook

    def on_signal(number: int, frame: FrameType | None) -> None:
        if isinstance(sys.exception(), Terminated):  # Schedulers send SIGTERM twice, and the clean-up must finish.
            return
        error = KeyboardInterrupt() if number == signal.SIGINT else Terminated(number)
        # numpy and torch swallow an exception that is raised as they load, or make an ImportError of it.
        importer = None
        while frame and frame is not caller:
            if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
                importer = frame.f_back
            frame = frame.f_back
        if importer is None:
            raise error
        if importer.f_trace and number == signal.SIGINT:  # A second Ctrl-C, since an import may never end.
            os._exit(128 + number)
        _raise_on_resuming(importer, error)

    def on_unraisable(event: Any) -> None:
        if isinstance(event.exc_value, KeyboardInterrupt | Terminated):  # The signal came in a finaliser.
            _raise_on_resuming(sys._getframe(1), event.exc_value)
        else:
            report(event)

    sys.unraisablehook = on_unraisable
    for number in (signal.SIGINT, *_TERMINATING):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, on_signal)


def terminate_at_once() -> None:
    """Lets SIGTERM and SIGHUP kill the process again, even in a native call, and with no clean-up."""
    for number in _TERMINATING:
        if getattr(signal.getsignal(number), "__module__", None) == __name__:
            signal.signal(number, signal.SIG_DFL)


def _raise_on_resuming(frame: FrameType, error: BaseException) -> None:
    def trace(*_: object) -> NoReturn:
        raise error  # Which also ends the tracing.

    frame.f_trace, frame.f_trace_opcodes = trace, True
    sys.settrace(lambda *_: None)
