"""From a hub name or a folder to a folder."""

import os
from collections.abc import Callable
from pathlib import Path

from treadle.weights.hub_cache import cached_folder, is_hub_name
from treadle.weights.tensors import shard_names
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
    if not is_hub_name(name):
        raise UserError(f"there is no folder {name!r}, and it is not a hub name such as owner/model")
    if (cached := cached_folder(name, revision)) and _is_whole(cached, needs_tokenizer, needs_weights):
        return cached
    # Imported late: the hub's client takes longer to import than a small model takes to load.
    from treadle.weights.download import download

    return download(name, revision, vet, needs_tokenizer, needs_weights)


def _is_whole(folder: Path, needs_tokenizer: bool, needs_weights: bool) -> bool:
    # Weights are downloaded last, so with them the optional files are there too.
    needed = [*(["tokenizer.json"] if needs_tokenizer else []), *shard_names(folder) * needs_weights]
    return all(os.path.isfile(folder / file) for file in needed)
