"""`convert`, which writes a portable checkpoint, and `build`, which writes an engine. See docs/formats.md."""

import functools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.library import Kernels
from treadle.backends.cpu.packing import quantize_weights
from treadle.checkpoint.config import SMALL_FILES
from treadle.checkpoint.manifest import EngineTarget, Manifest, file_digest
from treadle.checkpoint.tensors import ROTATION
from treadle.checkpoint.writer import TensorWriter
from treadle.models.spec import Linear, MatrixSpec, Spec, VectorSpec
from treadle.models.weights import Weights, engine_name
from treadle.parallel.sharding import shard
from treadle.placement import context_for, formats_for, threads_for
from treadle.quant import int8
from treadle.settings import Quant, Settings
from treadle.source import VOCAB_FILE, Source
from treadle.step import Limits
from treadle.text.tokenizer import load_tokenizer
from treadle_common import atomic
from treadle_common.errors import UserError

NamedTensors = Iterator[tuple[str, torch.Tensor]]


def convert(source: Source, output: Path, settings: Settings) -> None:
    if source.manifest:
        raise UserError(f"{source.folder} is already converted; convert the model that it came from")
    _write(source, output, settings, None, [_converted(source, settings)])


def build(source: Source, output: Path, settings: Settings) -> None:
    if source.manifest and source.manifest.engine:
        raise UserError(f"{source.folder} is already an engine; build from its checkpoint")
    if settings.device not in ("auto", "cpu"):
        raise UserError(f"only the CPU has engines; on {settings.device}, give the checkpoint to --model")
    context = context_for(settings, source.spec)
    target = EngineTarget(device="cpu", plan=settings.plan, max_context=context, max_batch_size=settings.max_batch_size)
    no_steps, formats = Limits(tokens=1, sequences=1, context=1, pages=1), formats_for(settings, source.dtype)
    specs = [shard(source.spec, settings.plan, rank, formats.int8) for rank in range(settings.plan.world_size)]
    weights = source.weights(CpuBackend(formats, no_steps, threads_for(settings.threads), eager=False))
    _write(source, output, settings, target, [_packed(spec, weights) for spec in specs])


def _converted(source: Source, settings: Settings) -> NamedTensors:
    """Keeps the source's names, so that the family reads both alike."""
    spec, tensors, formats = source.spec, source.tensors, formats_for(settings, source.dtype)
    quantize = functools.partial(quantize_weights, Kernels(threads_for(settings.threads)))

    def floats(linear: Linear, narrow: bool) -> tuple[str, torch.Tensor]:
        weight = tensors.floats(f"{linear.name}.weight", linear.shape)
        return f"{linear.name}.weight", weight.to(formats.dtype) if narrow and settings.dtype != "auto" else weight

    yield floats(spec.embedding, narrow=True)
    if formats.int8:
        yield ROTATION, int8.SIGNS
    for linear, exact in _linears(spec).items():
        if formats.int8 and not exact:
            weight = quantize(floats(linear, narrow=False)[1])
            yield from ((f"{linear.name}.weight_int8", weight.values), (f"{linear.name}.weight_scale", weight.scales))
        elif linear != spec.embedding:
            yield floats(linear, narrow=not exact)
        if linear.bias:
            yield f"{linear.name}.bias", tensors.floats(f"{linear.name}.bias", linear.shape[:1])
    for vector in spec.weights():
        if isinstance(vector, VectorSpec):
            yield vector.name, tensors.floats(vector.name, (vector.size,))


def _packed(model: Spec, weights: Weights) -> NamedTensors:
    yield f"{model.embedding.name}.weight", weights.table(model)
    for spec in model.weights():
        if isinstance(spec, VectorSpec):
            yield spec.name, weights.vector(spec)
        else:
            yield from (
                (f"{engine_name(spec)}.{role}", tensor) for role, tensor in weights.matrix(spec).tensors.items()
            )


def _linears(spec: Spec) -> dict[Linear, bool]:
    """Each stored matrix once, and whether it must stay exact."""
    matrices = (matrix for matrix in spec.weights() if isinstance(matrix, MatrixSpec))
    return {
        part if isinstance(part, Linear) else part.linear: matrix.exact
        for matrix in matrices
        for parts in matrix.stack
        for part in parts
    }


def _write(
    source: Source,
    output: Path,
    settings: Settings,
    target: EngineTarget | None,
    tensors_by_rank: Sequence[NamedTensors],
) -> None:
    load_tokenizer(source.folder, source.vocab_file)  # A broken one is refused before the long work.
    small_files = {name: source.folder / name for name in SMALL_FILES if (source.folder / name).exists()}
    small_files |= {VOCAB_FILE: source.vocab_file} if source.vocab_file else {}
    most_tensors = 2 * len(_linears(source.spec)) + 2 * sum(1 for _ in source.spec.weights())
    quant: Quant = "int8" if formats_for(settings, source.dtype).int8 else "none"
    with atomic.new_folder(output) as folder, source.progress("Building" if target else "Converting"):
        files = {name: file_digest(shutil.copyfile(path, folder / name)) for name, path in small_files.items()}
        manifest = Manifest(quant=quant, dtype=settings.dtype, engine=target, files=files, tensors={})
        for rank, tensors in enumerate(tensors_by_rank):
            with (folder / manifest.weights_file(rank)).open("wb") as file:
                writer = TensorWriter(file, most_tensors)
                for name, tensor in tensors:
                    writer.add(name, tensor)
                    del tensor  # Or it would stay in memory while the next is made.
                writer.finish()
            manifest.tensors.update((manifest.key(name, rank), value) for name, value in writer.checksums.items())
        manifest.write(folder)
