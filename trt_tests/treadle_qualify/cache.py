"""Converted weights, kept under a digest of everything that went into them."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from treadle_common import atomic
from treadle_common.errors import TreadleError, UserError

_VERSION = 1


def produce(cache: Path, inputs: Sequence[Path], settings: object, make: Callable[[Path], object]) -> tuple[Path, bool]:
    """Returns the folder that `make` fills, and whether an earlier call's could be reused.

    It is reused if the inputs' contents and `settings`, which is any JSON value, are the same, that call finished, and
    the folder's contents have not changed since.
    """
    key = json.dumps([_VERSION, settings, [digests(path) for path in inputs]], sort_keys=True)
    entry = cache / hashlib.sha256(key.encode()).hexdigest()[:32]
    entry.mkdir(parents=True, exist_ok=True)
    output, receipt = entry / "output", entry / "receipt.json"
    with (entry / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if receipt.exists() and output.exists() and receipt.read_bytes() == _receipt(output):
            return output, True
        receipt.unlink(missing_ok=True)
        if output.exists():
            shutil.rmtree(output)
        try:
            make(output)
            if not output.is_dir() or not any(output.iterdir()):
                raise TreadleError("the conversion ended well but wrote nothing")
        except BaseException:
            shutil.rmtree(output, ignore_errors=True)
            raise
        with atomic.replacing(receipt) as partial:
            partial.write_bytes(_receipt(output))
    return output, False


def digests(path: Path) -> dict[str, str]:
    """The SHA-256 of a file, or of each one below a folder, by relative name."""
    try:
        files = sorted(_files(path, frozenset()))
        with ThreadPoolExecutor(8) as pool:
            found = tqdm(pool.map(_digest, files), "Checking weights", len(files), leave=False, unit="file", delay=5)
            return dict(zip((os.path.relpath(file, path) for file in files), found, strict=True))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error


def _receipt(output: Path) -> bytes:
    return json.dumps({"version": _VERSION, "files": digests(output)}, indent=1).encode()


def _files(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links, as the tools do, but not in circles. Hidden files are git's and the hub's book-keeping."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for child in path.iterdir():
            if not child.name.startswith(".") and child.name != "__pycache__" and (child.is_dir() or child.is_file()):
                yield from _files(child, above | {real})


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
