"""From a hub name or a folder to a folder."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants

from treadle.checkpoint.tensors import shard_names
from treadle_common.errors import UserError


def locate(
    model: str | os.PathLike[str],
    revision: str | None,
    vet: Callable[[Path], object],
    needs_tokenizer: bool,
    needs_weights: bool = True,
) -> Path:
    """Downloads only what is not cached. `vet` sees a download's small files, and may refuse it before its weights."""
    name = os.fspath(model)
    folder = Path(os.path.expanduser(name))
    if name and os.path.isdir(folder):
        if revision is not None:
            raise UserError(f"a revision applies to a hub name, and {name} is a folder")
        return folder
    if os.path.isfile(folder):
        raise UserError(f"{name} is a file; name the folder that holds config.json and the safetensors weights")
    if not re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name):
        raise UserError(f"there is no folder {name!r}, and it is not a hub name such as owner/model")
    if cached := _cached(name, revision or "main", needs_tokenizer, needs_weights):
        return cached
    # Imported late: the hub's client takes longer to import than a small model takes to load.
    from treadle.checkpoint.download import download

    return download(name, revision, vet, needs_tokenizer, needs_weights)


def _cached(name: str, revision: str, needs_tokenizer: bool, needs_weights: bool) -> Path | None:
    repository = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    ref = repository / "refs" / revision
    folder = repository / "snapshots" / (ref.read_text().strip() if os.path.isfile(ref) else revision)
    if not os.path.isdir(folder):
        return None
    # Weights are downloaded last, so with them the optional files are there too.
    needed = ["config.json", *(["tokenizer.json"] if needs_tokenizer else []), *shard_names(folder) * needs_weights]
    return folder if all(os.path.isfile(folder / file) for file in needed) else None
