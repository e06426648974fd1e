"""From what `--model` names to a folder or a GGUF file on this machine."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from treadle.config.json_file import read_json
from treadle.config.pooling import ENCODER_TYPES, MODULES_FILE
from treadle.weights.gguf import names
from treadle.weights.hub_cache import cached_folder, cached_snapshot, is_hub_name, never_fetched
from treadle.weights.tensors import shard_names
from treadle_common.errors import UserError


def locate_gguf(model: str | os.PathLike[str], revision: str | None) -> Path | None:
    """A file, or the one that `owner/repo:TAG` names, downloaded if need be. None if `model` means neither."""
    name = os.fspath(model)
    path, (repository, _, tag) = Path(os.path.expanduser(name)), name.partition(":")
    if os.path.isfile(path) and _is_gguf(path):
        if revision is not None:
            raise UserError(f"a revision applies to a hub name, and {name} is a file")
        return path
    if os.path.exists(path):
        return None
    if not (tag and "/" in repository and is_hub_name(repository)):
        if name.lower().endswith(".gguf"):
            raise UserError(f"there is no file {name!r}; one on the hub is named as owner/repo:Q4_K_M")
        return None
    snapshot = cached_snapshot(repository, revision)
    cached = [str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.exists()]
    if names.tagged(cached, tag) and set(parts := names.choose(repository, cached, tag)) <= set(cached):
        return snapshot / parts[0]
    from treadle.weights.download import download_gguf  # As in `locate`.

    return download_gguf(repository, revision, tag)


def _is_gguf(path: Path) -> bool:
    """Some programs keep the file under its checksum, with no suffix."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return path.suffix.lower() == ".gguf"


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
        raise UserError(
            f"{name} is a file, and not GGUF; name the folder that holds config.json and the safetensors weights"
        )
    if not is_hub_name(name):
        raise UserError(f"there is no folder {name!r}, and it is not a hub name such as owner/model")
    cached = cached_folder(name, revision)
    has_weights = cached is not None and all(os.path.isfile(cached / file) for file in shard_names(cached))
    has_tokenizer = cached is not None and os.path.isfile(cached / "tokenizer.json")
    can_run = (has_weights or not needs_weights) and (has_tokenizer or not needs_tokenizer)
    # Another program may have fetched only the files that it needed. The other small ones come with these two.
    lacking = never_fetched(cached, ["generation_config.json", "tokenizer_config.json"]) if cached else []
    if cached and (pools := _may_pool(name, cached)):
        lacking = never_fetched(cached, [MODULES_FILE, "tokenizer_config.json"])
    if cached and can_run and not lacking:
        return cached
    # Imported late: the hub's client takes longer to import than a small model takes to load.
    from treadle.weights.download import download

    # Asking for a branch would move its ref to the newest commit, and away from the weights that are here.
    revision = cached.name if cached and has_weights else revision
    if not (cached and can_run):
        return download(name, revision, vet, needs_tokenizer, needs_weights)
    try:
        return download(name, revision, lambda folder: None, needs_tokenizer, needs_weights)
    except UserError:
        logging.getLogger("treadle").warning(
            "the cache has no %s for %s, and the hub could not be asked; %s",
            " or ".join(lacking),
            name,
            "its pooling may be wrong" if pools else "an end token may be missed",
        )
        return cached


def _may_pool(name: str, folder: Path) -> bool:
    """Only its name and its modules tell Qwen3's embedding model from the language model."""
    return "embedding" in name.lower() or read_json(folder / "config.json").get("model_type") in ENCODER_TYPES
