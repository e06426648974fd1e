"""treadle.json, which makes a folder a Treadle checkpoint or engine. docs/formats.md describes both."""

import dataclasses
import hashlib
import json
import os
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from treadle.checkpoint.config import Config, read_json
from treadle.parallel.plan import Plan
from treadle.settings import Dtype, Quant
from treadle_common.errors import UserError

FILE = "treadle.json"
# Not model.safetensors: without its manifest, no loader may take the folder for a whole model.
WEIGHTS_FILE = "weights.safetensors"

_VERSIONS = {"checkpoint": 2, "engine": 3}
_QUANTS: tuple[Quant, ...] = ("none", "int8", "int4")


@dataclass(frozen=True, kw_only=True)
class EngineTarget:
    """What an engine was packed for."""

    device: str
    plan: Plan
    max_context: int
    max_batch_size: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    quant: Quant
    dtype: Dtype
    engine: EngineTarget | None
    files: dict[str, str]
    """The SHA-256 of each small file."""
    tensors: dict[str, int]
    """The `checksum` of each tensor, under its `key`."""

    def weights_file(self, rank: int) -> str:
        return f"weights.rank{rank}.safetensors" if self._is_split else WEIGHTS_FILE

    def key(self, tensor: str, rank: int) -> str:
        return f"rank{rank}/{tensor}" if self._is_split else tensor

    def rank_with(self, checksum_of: Callable[[str], int | None]) -> int | None:
        """The rank, if any, whose every tensor has the checksum given for its name."""
        for rank in range(self.engine.plan.world_size if self.engine and self._is_split else 0):
            prefix = self.key("", rank)
            own = {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}
            if own and all(checksum_of(name) == value for name, value in own.items()):
                return rank
        return None

    @property
    def _is_split(self) -> bool:
        return self.engine is not None and self.engine.plan.world_size > 1

    def write(self, folder: Path) -> None:
        kind = "engine" if self.engine else "checkpoint"
        # The oldest version that can hold it, so that older releases read what they can.
        version = {"checkpoint": 2, "engine": 3}[kind] if self.quant == "int4" else 2 if self._is_split else 1
        document: dict[str, typing.Any] = {"format": kind, "version": version, **dataclasses.asdict(self)}
        if self.engine:
            sizes = document["engine"].pop("plan")
            document["engine"] |= sizes if self._is_split else {"world_size": 1}
        (folder / FILE).write_text(json.dumps(document, indent=1) + "\n")


def read_manifest(folder: Path, verify: bool = True) -> Manifest | None:
    """`verify` checks the small files too. None for a Hugging Face folder."""
    if not os.path.exists(path := folder / FILE):
        if verify and any(folder.glob("weights*.safetensors")) and not any(folder.glob("model*.safetensors")):
            raise UserError(f"{folder} has no {FILE}, so it is unfinished or damaged; make it again")
        return None
    document = Config(read_json(path), str(path))
    kind, version = document.choice("format", list(_VERSIONS)), document.size("version")
    if version > _VERSIONS[kind]:
        raise UserError(
            f"{folder} is a version {version} {kind}, and this Treadle reads up to {_VERSIONS[kind]}; upgrade"
        )
    engine, files, tensors = None, document.section("files"), document.section("tensors")
    if kind == "engine":
        target = document.section("engine")
        sizes = {name: target.size(name) for name in ("max_context", "max_batch_size")}
        plan = Plan(**{name: target.size(name, 1) for name in vars(Plan())})
        engine = EngineTarget(device=target.text("device"), plan=plan, **sizes)
    manifest = Manifest(
        quant=document.choice("quant", _QUANTS),
        dtype=document.choice("dtype", typing.get_args(Dtype)),
        engine=engine,
        files={name: files.text(name) for name in files},
        tensors={name: tensors.size(name, least=0) for name in tensors},
    )
    for name, digest in manifest.files.items() if verify else ():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise UserError(f"{folder / name} is missing, damaged or edited; make the {kind} again")
    return manifest


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
