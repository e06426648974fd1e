"""The small files of a Hugging Face folder, made once from a GGUF file's keys and kept in the user's cache."""

import atexit
import contextlib
import json
import logging
import os
import shutil
import tempfile
from pathlib import Path

import xxhash

from treadle.config.json_file import Config
from treadle.config.pooling import pooling_files
from treadle.text.gguf_vocabulary import tokenizer_files, unused_sampling
from treadle.weights.gguf.header import Header
from treadle_common import atomic
from treadle_common.errors import UserError

_VERSION = 2
"""Raise it whenever the same keys would give other tokenizer files."""


def small_files(header: Header, config: Config) -> Path:
    """The folder is named by what it was made from, so it is never stale. With no cache it is made anew each time."""
    if unused := unused_sampling(header.keys):
        logging.getLogger("treadle").warning("not acted on in %s: %s", header.path, ", ".join(unused))
    config_text = json.dumps(config.values)
    name = f"v{_VERSION}-{xxhash.xxh3_128_hexdigest((header.digest + config_text).encode())}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "treadle", "gguf")
    if os.path.isfile(cache / name / "config.json"):
        return cache / name
    pooling = pooling_files(config.text("pooling_mode")) if "pooling_mode" in config else {}
    files = tokenizer_files(header.keys) | pooling | {"config.json": config_text}
    with contextlib.suppress(OSError, UserError):
        return _write(files, cache / name)
    scratch = Path(tempfile.mkdtemp(prefix="treadle-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return _write(files, scratch)


def _write(files: dict[str, str], folder: Path) -> Path:
    """Other ranks may be writing the same. Each file appears whole, and the last says that all are there."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(folder / name) as partial:
            partial.write_text(text)
    return folder
