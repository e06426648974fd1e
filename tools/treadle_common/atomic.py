"""Output that appears whole or not at all."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from treadle_common.errors import UserError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place only if the block succeeds."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{target.name}.{os.urandom(4).hex()}.partial"
    try:
        if target.exists() and not target.is_file():
            raise UserError(f"cannot write {path}: it is not a regular file")
        partial.touch(exist_ok=False)
        try:
            yield partial
            _flush(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder beside `path`, which becomes `path` only if the block succeeds. It replaces no file."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{target.name}.partial"
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{path} is not an empty folder; remove it, or name another")
        if os.path.ismount(target) or target == Path.cwd():
            raise UserError(f"{path} is the current folder or a mount point, which cannot be replaced; name one inside")
        partial.mkdir(parents=True, exist_ok=True)
        lock = os.open(partial, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
            for leftover in partial.iterdir():  # Of a writer that was killed.
                shutil.rmtree(leftover) if leftover.is_dir() and not leftover.is_symlink() else leftover.unlink()
            yield partial
            for written in filter(Path.is_file, partial.rglob("*")):
                _flush(written)
            partial.replace(target)
    except BlockingIOError as error:
        raise UserError(f"another process is writing {path}") from error
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def _flush(path: Path) -> None:
    with path.open("rb") as written:
        os.fsync(written.fileno())
