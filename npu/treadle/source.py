"""Whatever `--model` names, opened: a hub name, a Hugging Face folder, a checkpoint or an engine."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from treadle import progress
from treadle.backends.interface import Backend
from treadle.checkpoint.config import Config, read_json
from treadle.checkpoint.locate import locate
from treadle.checkpoint.manifest import Manifest, read_manifest
from treadle.checkpoint.random_tensors import RandomTensors
from treadle.checkpoint.tensors import Tensors, fp8_block, no_config
from treadle.models.families import read_spec
from treadle.models.spec import Linear, Spec
from treadle.models.weights import CheckpointWeights, EngineWeights, Weights
from treadle.settings import Settings
from treadle.text.tokenizer import NoTokenizer, Tokenizer, load_tokenizer
from treadle_common.errors import UserError

VOCAB_FILE = "sentencepiece.model"
"""Where a checkpoint or an engine keeps the --vocab-file that it was made with."""


@dataclass(frozen=True)
class Source:
    name: str
    """As the user gave it."""
    folder: Path
    vocab_file: Path | None
    spec: Spec
    manifest: Manifest | None
    tensors: Tensors
    dtype: torch.dtype
    """In which its unquantised weights come."""

    def settle(self, settings: Settings) -> Settings:
        """Gives `auto` what a checkpoint or an engine has fixed, and refuses what an engine cannot do."""
        manifest = self.manifest
        if manifest is None:
            return settings
        if (target := manifest.engine) is None:
            is_fixed = settings.quant == "auto" and manifest.quant != "none"
            return dataclasses.replace(settings, quant=manifest.quant) if is_fixed else settings
        asked = "the reference backend" if settings.backend == "reference" else settings.device.replace("auto", "cpu")
        if target.device != asked:
            raise UserError(f"{self.folder} is an engine for {target.device}, not {asked}; use its checkpoint")
        if target.plan != settings.plan:
            sizes = ", ".join(f"{name} {size}" for name, size in vars(target.plan).items() if size > 1) or "one rank"
            raise UserError(f"{self.folder} is an engine for {sizes}; state that plan or none, or use its checkpoint")
        for name, built in (("quant", manifest.quant), ("dtype", manifest.dtype)):
            if getattr(settings, name) not in ("auto", built):
                raise UserError(f"{self.folder} was built with {name} {built}; leave --{name} out, or build another")
        if (settings.max_context or 0) > target.max_context:
            raise UserError(f"{self.folder} was built for {target.max_context} positions; build one for more")
        batch = min(settings.max_batch_size, target.max_batch_size)
        return dataclasses.replace(settings, quant=manifest.quant, dtype=manifest.dtype, max_batch_size=batch)

    def tokenizer(self) -> Tokenizer:
        if (
            isinstance(self.tensors, RandomTensors)
            and not self.vocab_file
            and not any(self.folder.glob("tokenizer.json"))
        ):
            return NoTokenizer()
        return load_tokenizer(self.folder, self.vocab_file)

    def weights(self, backend: Backend) -> Weights:
        if backend.formats.int4 and not (self.manifest and self.manifest.quant == "int4"):
            logging.getLogger("treadle").warning(
                "the int4 weights of %s are rounded plainly; `treadle convert --quant int4` calibrates them, "
                "and errs far less",
                self.name,
            )
        return (EngineWeights if self.manifest and self.manifest.engine else CheckpointWeights)(self.tensors, backend)

    @contextlib.contextmanager
    def progress(self, description: str, show: bool = True) -> Iterator[None]:
        """Shows how much of the tensors has been read."""
        with progress.bar(description, self.tensors.total_bytes, "B", show) as bar:
            self.tensors.on_read = bar.update
            yield


def open_source(
    model: str | os.PathLike[str],
    revision: str | None = None,
    vocab_file: str | os.PathLike[str] | None = None,
    vet: Callable[[Spec], object] = lambda spec: None,
    *,
    rank: int = 0,
    random_weights: bool = False,
) -> Source:
    """`vet` may refuse a hub model before its weights are downloaded. Of an engine, only `rank`'s file is opened."""
    folder = locate(
        model,
        revision,
        lambda folder: vet(_describe(folder)[0]),
        needs_tokenizer=vocab_file is None,
        needs_weights=not random_weights,
    )
    manifest = None if random_weights else read_manifest(folder)
    spec, block = _describe(folder)
    if manifest and manifest.engine and rank >= manifest.engine.plan.world_size:
        rank = 0  # `settle` refuses it, and says why.
    tensors = RandomTensors() if random_weights else Tensors(folder, manifest, block, rank)
    spec = _settle_tie(spec, tensors)
    if spec.predictor and spec.predictor.hidden_norm.name not in tensors:
        spec = dataclasses.replace(spec, predictor=None)  # Many copies of a model leave its MTP layer out.
    if manifest and manifest.engine:
        spec = dataclasses.replace(spec, context=manifest.engine.max_context)
    if vocab_file is None and manifest and VOCAB_FILE in manifest.files:
        vocab_file = folder / VOCAB_FILE
    dtype = torch.float8_e4m3fn if block and not manifest else tensors.dtype(f"{spec.embedding.name}.weight")
    vocab_file = None if vocab_file is None else Path(vocab_file)
    return Source(os.fspath(model), folder, vocab_file, spec, manifest, tensors, dtype)


def _settle_tie(spec: Spec, tensors: Tensors) -> Spec:
    """As in transformers, a tied model uses a head that its file holds, and takes the embedding from it if need be."""
    if spec.head.stack[0][0] != spec.embedding or not tensors.holds("lm_head"):
        return spec
    head = Linear("lm_head", spec.embedding.shape)
    embedding = spec.embedding if f"{spec.embedding.name}.weight" in tensors else head
    return dataclasses.replace(spec, embedding=embedding, head=dataclasses.replace(spec.head, stack=[[head]]))


def _describe(folder: Path) -> tuple[Spec, tuple[int, int] | None]:
    if not (path := folder / "config.json").exists():
        raise no_config(folder, os.listdir(folder))
    config = Config(read_json(path), str(path))
    return read_spec(config), fp8_block(config)
