"""Which LoRA adapters the options name."""

import os
from collections.abc import Sequence
from pathlib import Path

from treadle.config.json_file import Config
from treadle_common.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
OWN = ""
"""The name of an adapter in the folder of `--model`, which serves the requests that name none."""


def named_adapters(stated: Sequence[str]) -> dict[str, Path]:
    adapters: dict[str, Path] = {}
    for each in stated:
        name, _, folder = str(each).partition("=")
        if not name or not folder or name in adapters:
            raise UserError(f"--lora takes NAME=FOLDER, with another name each time, not {each!r}")
        adapters[name] = Path(os.path.expanduser(folder))
    return adapters


def base_of(folder: Path) -> tuple[str, str | None] | None:
    """The base model and its revision, if `folder` holds an adapter. A model that lies beside it is the base."""
    if not os.path.isfile(folder / ADAPTER_CONFIG):
        return None
    if (folder / "config.json").exists() and any(folder.glob("model*.safetensors")):
        return (str(folder), None) if any(folder.glob("adapter_model.*")) else None
    config = Config.read(folder / ADAPTER_CONFIG)
    if not (base := config.text("base_model_name_or_path", "")):
        raise UserError(f"{folder} holds only an adapter, which names no base; use --model BASE --lora NAME={folder}")
    return base, config.text("revision", "") or None
