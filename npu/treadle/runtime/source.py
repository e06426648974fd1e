"""Whatever `--model` names, opened: a hub name, a Hugging Face folder, a checkpoint or an engine."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from treadle.backends.interface import AnyBackend
from treadle.config.json_file import Config
from treadle.config.options import PathLike
from treadle.model.families import model_type, read_spec
from treadle.model.loading import Loader, PackedLoader
from treadle.model.parameters import Linear
from treadle.model.spec import Spec
from treadle.runtime import progress
from treadle.text.tokenizer import NoTokenizer, Tokenizer, load_tokenizer
from treadle.weights.formats import SCHEMES
from treadle.weights.locate import locate
from treadle.weights.manifest import Manifest, read_manifest
from treadle.weights.random_tensors import RandomTensors
from treadle.weights.tensors import Tensors, fp8_block, no_config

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
    is_multimodal: bool

    @property
    def is_engine(self) -> bool:
        return bool(self.manifest and self.manifest.engine)

    def tokenizer(self) -> Tokenizer:
        is_bare = isinstance(self.tensors, RandomTensors) and not (self.folder / "tokenizer.json").exists()
        if is_bare and not self.vocab_file:
            return NoTokenizer()
        return load_tokenizer(self.folder, self.vocab_file, self.spec.vocabulary)

    def quant(self, asked: str) -> str:
        """An engine has only its own, even as another model's draft model."""
        return self.manifest.quant if self.manifest and self.is_engine else asked

    def loader(self, backend: AnyBackend, quant: str) -> Loader:
        if self.quant(quant) == "int4" and not (self.manifest and self.manifest.quant == "int4"):
            logging.getLogger("treadle").warning(
                "the int4 weights of %s are rounded plainly; `treadle convert --quant int4` calibrates them, "
                "and errs far less",
                self.name,
            )
        return (PackedLoader if self.is_engine else Loader)(self.tensors, backend, SCHEMES[self.quant(quant)])

    @contextlib.contextmanager
    def progress(self, description: str, show: bool = True) -> Iterator[None]:
        """Shows how much of the tensors has been read."""
        with progress.bar(description, self.tensors.total_bytes, "B", show) as bar:
            self.tensors.on_read = bar.update
            yield


def open_source(
    model: PathLike,
    revision: str | None = None,
    vocab_file: PathLike | None = None,
    vet: Callable[[Spec], object] = lambda spec: None,
    *,
    rank: int = 0,
    random_weights: bool = False,
) -> Source:
    """`vet` may refuse a hub model before its weights are downloaded. Of an engine, only `rank`'s file is opened."""

    def check(folder: Path) -> None:
        fp8_block(config := _config(folder))
        vet(read_spec(config))

    folder = locate(model, revision, check, needs_tokenizer=vocab_file is None, needs_weights=not random_weights)
    manifest, config = None if random_weights else read_manifest(folder), _config(folder)
    spec, block = read_spec(config), fp8_block(config)
    tensors = RandomTensors() if random_weights else Tensors(folder, manifest, block, model_type(config), rank)
    spec = _settle_tie(spec, tensors)
    if spec.predictor and spec.predictor.hidden_norm.name not in tensors:
        spec = replace(spec, predictor=None)  # Many copies of a model leave its MTP layer out.
    if manifest and manifest.engine:
        spec = replace(spec, context=manifest.engine.max_context)
    if vocab_file is None and manifest and VOCAB_FILE in manifest.files:
        vocab_file = folder / VOCAB_FILE
    table = f"{spec.embedding.first.linear.name}.weight"
    # A quantised embedding is restored to float32.
    dtype = torch.float32 if manifest and table not in tensors else tensors.dtype(table)
    dtype = torch.float8_e4m3fn if block and not manifest else dtype
    vocab_file = None if vocab_file is None else Path(vocab_file)
    return Source(os.fspath(model), folder, vocab_file, spec, manifest, tensors, dtype, "text_config" in config)


def _settle_tie(spec: Spec, tensors: Tensors) -> Spec:
    """As in transformers, a tied model uses a head that its file holds, and takes the embedding from it if need be."""
    table = spec.embedding.first.linear
    if spec.head.first != table or not tensors.holds("lm_head"):
        return spec
    head = [[Linear("lm_head", table.shape)]]
    embedding = spec.embedding if tensors.holds(table.name) else replace(spec.embedding, stack=head)
    return replace(spec, embedding=embedding, head=replace(spec.head, stack=head))


def _config(folder: Path) -> Config:
    if not (folder / "config.json").exists():
        raise no_config(folder, os.listdir(folder))
    return Config.read(folder / "config.json")
