"""Whatever `--model` names, opened: a hub name, a Hugging Face folder, a GGUF file, a checkpoint or an engine."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from treadle.backends.interface import AnyBackend
from treadle.backends.registry import BACKENDS
from treadle.config.json_file import Config
from treadle.config.options import PathLike
from treadle.config.pooling import has_pooling, read_pooling
from treadle.model.adapters import open_adapter
from treadle.model.families import model_type, read_spec
from treadle.model.layers.pooling import Pooling
from treadle.model.linears import int8_matrices, linears, map_linears, mark_sensitive
from treadle.model.loading import Loader, PackedLoader
from treadle.model.parameters import Linear, VectorSpec
from treadle.model.spec import Spec
from treadle.runtime import progress
from treadle.runtime.settings import Settings
from treadle.text.tokenizer import NoTokenizer, Tokenizer, load_tokenizer
from treadle.weights.formats import SCHEMES
from treadle.weights.formats.fp8 import Fp8Weight
from treadle.weights.locate import locate, locate_gguf
from treadle.weights.lora import Adapter
from treadle.weights.manifest import Manifest, read_manifest
from treadle.weights.prequantized import read_method
from treadle.weights.random_tensors import RandomTensors
from treadle.weights.tensors import Tensors, fp8_block, no_config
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

    def as_run(self, settings: Settings) -> "Source":
        """With the weights marked that keep the precision of their file, or more than `quant` gives the others."""
        if names := int8_matrices(self.spec, self.manifest, settings.quant):
            return replace(self, spec=mark_sensitive(self.spec, names))
        if self.manifest or not settings.keeps_formats:
            return self
        entry = BACKENDS[settings.backend]
        kept = {each: self.tensors.kept(each.name, each.shape, Fp8Weight in entry.kept) for each in linears(self.spec)}
        if entry.keeps(kept.values()):
            if not any(kept.values()):
                return self
            return replace(self, spec=map_linears(self.spec, lambda each: replace(each, kept=kept[each])))
        if names := sorted({each.name for each in kept.values() if each and each.format}):
            wider = "floats" if settings.quant == "none" else settings.quant
            logging.getLogger("treadle").warning(
                "the %s backend has no kernels for %s, so the weights load as %s",
                settings.backend,
                " or ".join(names),
                wider,
            )
        return self

    def adapter(self, folder: Path) -> Adapter:
        return open_adapter(folder, list(self.spec.weights()), model_type(_config(self.folder)))

    def loader(self, backend: AnyBackend, quant: str) -> Loader:
        if self.quant(quant) == "int4" and not (self.manifest and self.manifest.quant == "int4"):
            logging.getLogger("treadle").warning(
                "the int4 weights of %s are rounded plainly; `treadle convert --quant int4` calibrates them, "
                "which does better for its size",
                self.name,
            )
        is_made_there = isinstance(self.tensors, RandomTensors) and backend.device.type == "cuda"
        tensors = RandomTensors(backend.device) if is_made_there else self.tensors
        return (PackedLoader if self.is_engine else Loader)(tensors, backend, SCHEMES[self.quant(quant)])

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
        spec = _spec(folder, config)
        if not read_method(config):  # The size of such a model is not known until its files are here.
            vet(spec)

    if file := locate_gguf(model, revision):
        return _open_gguf(os.fspath(model), file, vocab_file, random_weights)
    folder = locate(model, revision, check, needs_tokenizer=vocab_file is None, needs_weights=not random_weights)
    manifest, config = None if random_weights else read_manifest(folder), _config(folder)
    spec, block = _spec(folder, config), fp8_block(config)
    tensors = (
        RandomTensors()
        if random_weights
        else Tensors(folder, manifest, block, model_type(config), rank, read_method(config))
    )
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


def _open_gguf(name: str, file: Path, vocab_file: PathLike | None, random_weights: bool) -> Source:
    # Imported late, along with the gguf package, for which no other model should wait.
    from treadle.runtime.gguf_folder import small_files
    from treadle.weights.gguf.header import read_header
    from treadle.weights.gguf.tensors import GgufTensors

    own = GgufTensors(header := read_header(file))
    spec = read_spec(own.config)
    vectors = [each.name for each in spec.weights() if isinstance(each, VectorSpec)]
    own.check_all_used(
        vectors + [f"{each.name}.{part}" for each in linears(spec) for part in ["weight"] + ["bias"] * each.bias]
    )
    tensors, vocab_file = RandomTensors() if random_weights else own, None if vocab_file is None else Path(vocab_file)
    folder = small_files(header, own.config)
    spec = _with_pooling(spec, folder, own.config)
    return Source(name, folder, vocab_file, spec, None, tensors, own.dtype("matrices"), False)


def _spec(folder: Path, config: Config) -> Spec:
    return _with_pooling(read_spec(config), folder, config)


def _with_pooling(spec: Spec, folder: Path, config: Config) -> Spec:
    """That which the files of sentence-transformers give to an encoder, or to Qwen3."""
    if not (spec.pooling or (model_type(config) == "qwen3" and has_pooling(folder))):
        return spec
    classifier = spec.pooling.classifier if spec.pooling else None
    stated = read_pooling(folder, is_reranker=bool(classifier))
    if not spec.is_encoder and stated.mode != "lasttoken":
        raise UserError(f"{folder} pools by {stated.mode}, and Treadle pools a causal model only by lasttoken")
    return replace(spec, head=spec.embedding, pooling=Pooling(config=stated, classifier=classifier))


def _settle_tie(spec: Spec, tensors: Tensors) -> Spec:
    """As in transformers, a tied model uses a head that its file holds, and takes the embedding from it if need be."""
    table = spec.embedding.first.linear
    if spec.pooling or spec.head.first != table or not tensors.holds("lm_head"):
        return spec
    head = [[Linear("lm_head", table.shape)]]
    embedding = spec.embedding if tensors.holds(table.name) else replace(spec.embedding, stack=head)
    return replace(spec, embedding=embedding, head=replace(spec.head, stack=head))


def _config(folder: Path) -> Config:
    if not (folder / "config.json").exists():
        raise no_config(folder, os.listdir(folder))
    return Config.read(folder / "config.json")
