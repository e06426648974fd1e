"""The errors that a command reports in a line or two, with no traceback."""

import contextlib
from collections.abc import Iterator


class TreadleError(Exception):
    """A failure whose message is the whole story."""

    exit_code = 1


class UserError(TreadleError, ValueError):
    """A mistake in flags, arguments or files. The message names the cause and the cure."""

    exit_code = 2


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Puts a place, such as a file and line, before any `UserError` of the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
