"""Finds a model's config.json, which is all that `treadle plan` reads of it."""

import os
from pathlib import Path

from treadle.weights.hub_cache import cached_folder, is_hub_name
from treadle_common.errors import UserError


def find_config(model: str, revision: str | None, was_typed: bool) -> Path:
    """A recipe's bare word is a placeholder more often than a hub name, so only a typed one is looked up."""
    path = Path(os.path.expanduser(model))
    if model and os.path.exists(path):
        if revision is not None:
            raise UserError(f"a revision applies to a hub name, and {model} is on this machine")
        config = path / "config.json" if path.is_dir() else path
        if config.suffix.lower() != ".json" or not config.exists():
            raise UserError(f"{model} is neither a config.json nor a folder that holds one")
        return config
    if not is_hub_name(model) or not (was_typed or "/" in model):
        raise UserError(f"there is no folder {model!r}; give --model a folder, a config.json or a hub name")
    if cached := cached_folder(model, revision):
        return cached / "config.json"
    from treadle.weights.download import download_config  # Slow to import.

    return download_config(model, revision)
