"""treadle.json, which makes a folder a Treadle checkpoint or engine. docs/formats.md describes both."""

import dataclasses
import hashlib
import json
import os
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.config.json_file import MANIFEST_FILE, Config
from treadle.config.options import Dtype, Quant
from treadle.config.plan import Plan
from treadle_common.errors import UserError

# Not model.safetensors: without its manifest, no loader may take the folder for a whole model.
WEIGHTS_FILE = "weights.safetensors"
SMALL_FILES = (
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
"""All that Treadle reads of a checkpoint, beside its weights."""

_VERSIONS = {"checkpoint": 3, "engine": 4}
_FIRST_WITH_XXHASH = {"checkpoint": 3, "engine": 4}
_QUANTS: tuple[Quant, ...] = ("none", "int8", "int4")


@dataclass(frozen=True, kw_only=True)
class BuildTarget:
    """What an engine was packed for."""

    device: str
    plan: Plan
    max_context: int
    max_batch_size: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    quant: Quant
    dtype: Dtype
    engine: BuildTarget | None
    files: dict[str, str]
    """The SHA-256 of each small file."""
    tensors: dict[str, str | int]
    """The `checksum` of each tensor, under its `key`."""
    int8_matrices: Sequence[str] = ()
    """Of the layers, in an int4 engine that was not calibrated."""

    def weights_file(self, rank: int) -> str:
        return f"weights.rank{rank}.safetensors" if self.is_split else WEIGHTS_FILE

    def key(self, tensor: str, rank: int) -> str:
        return f"rank{rank}/{tensor}" if self.is_split else tensor

    @property
    def is_split(self) -> bool:
        return self.engine is not None and self.engine.plan.world_size > 1

    def write(self, folder: Path) -> None:
        kind = "engine" if self.engine else "checkpoint"
        document: dict[str, typing.Any] = {"format": kind, "version": _VERSIONS[kind], **dataclasses.asdict(self)}
        if self.engine:
            document["engine"] |= document["engine"].pop("plan")
        (folder / MANIFEST_FILE).write_text(json.dumps(document, indent=1) + "\n")


def read_manifest(folder: Path, verify: bool = True) -> Manifest | None:
    """`verify` checks the small files too. None for a Hugging Face folder."""
    if not os.path.exists(path := folder / MANIFEST_FILE):
        if verify and any(folder.glob("weights*.safetensors")) and not any(folder.glob("model*.safetensors")):
            raise UserError(f"{folder} has no {MANIFEST_FILE}, so it is unfinished or damaged; make it again")
        return None
    document = Config.read(path)
    kind, version = document.choice("format", list(_VERSIONS)), document.size("version")
    if version > _VERSIONS[kind]:
        raise UserError(
            f"{folder} is a version {version} {kind}, and this Treadle reads up to {_VERSIONS[kind]}; upgrade"
        )
    engine, files, tensors = None, document.section("files"), document.section("tensors")
    if kind == "engine":
        target = document.section("engine")
        sizes = {name: target.size(name) for name in ("max_context", "max_batch_size")}
        stated: dict[str, Any] = {
            name: target.switch(name, False) if usual is False else target.size(name, 1)
            for name, usual in vars(Plan()).items()
        }
        plan = Plan(**stated)
        engine = BuildTarget(device=target.text("device"), plan=plan, **sizes)
    has_xxhash = version >= _FIRST_WITH_XXHASH[kind]
    manifest = Manifest(
        quant=document.choice("quant", _QUANTS),
        dtype=document.choice("dtype", typing.get_args(Dtype)),
        engine=engine,
        files={name: files.text(name) for name in files},
        tensors={name: tensors.text(name) if has_xxhash else tensors.size(name, least=0) for name in tensors},
        int8_matrices=document.items("int8_matrices", str),
    )
    for name, digest in manifest.files.items() if verify else ():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise UserError(f"{folder / name} is missing, damaged or edited; make the {kind} again")
    return manifest


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
