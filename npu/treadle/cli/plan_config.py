"""Finds a model's config.json, which is all that `treadle plan` reads of it."""

import os
import re
from pathlib import Path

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
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) or not (was_typed or "/" in model):
        raise UserError(f"there is no folder {model!r}; give --model a folder, a config.json or a hub name")

    import huggingface_hub  # Slow to import.

    try:
        cached = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:  # Each release of the client has its own HTTP library, with its own errors.
        from treadle.checkpoint.download import explain_failure

        raise explain_failure(model, revision, error) from error
