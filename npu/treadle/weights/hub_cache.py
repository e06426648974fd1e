"""Hub names, and what of them is on this machine. It imports neither torch nor the hub's client, which are slow."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name))


def cached_snapshot(name: str, revision: str | None) -> Path:
    """Where a repository's files lie, if any were downloaded."""
    revision = revision or "main"
    repository = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    ref = repository / "refs" / revision
    return repository / "snapshots" / (ref.read_text().strip() if os.path.isfile(ref) else revision)


def cached_folder(name: str, revision: str | None) -> Path | None:
    """Where a model's config.json has been downloaded to. Its other files may be missing."""
    folder = cached_snapshot(name, revision)
    return folder if os.path.isfile(folder / "config.json") else None


def never_fetched(folder: Path, files: Iterable[str]) -> list[str]:
    """Those that a cached commit lacks, though the hub may have them."""
    return [file for file in files if not (os.path.isfile(folder / file) or os.path.isfile(_absence(folder, file)))]


def note_absent(folder: Path, files: Iterable[str]) -> None:
    with contextlib.suppress(OSError):  # The cache may be another user's.
        for file in files:
            _absence(folder, file).parent.mkdir(parents=True, exist_ok=True)
            _absence(folder, file).touch()


def _absence(folder: Path, file: str) -> Path:
    """The empty file by which the hub's client, too, remembers that a commit has no such file."""
    return folder.parent.parent / ".no_exist" / folder.name / file
