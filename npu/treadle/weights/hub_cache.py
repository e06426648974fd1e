"""Hub names, and what of them is on this machine. It imports neither torch nor the hub's client, which are slow."""

import os
import re
from pathlib import Path

from huggingface_hub import constants


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name))


def cached_folder(name: str, revision: str | None) -> Path | None:
    """Where a model's config.json has been downloaded to. Its other files may be missing."""
    revision = revision or "main"
    repository = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    ref = repository / "refs" / revision
    folder = repository / "snapshots" / (ref.read_text().strip() if os.path.isfile(ref) else revision)
    return folder if os.path.isfile(folder / "config.json") else None
