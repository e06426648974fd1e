"""`convert`, which writes a portable checkpoint, and `build`, which writes an engine. See docs/formats.md."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from treadle.backends.cpu.library import Kernels
from treadle.backends.cpu.packing import KERNELS
from treadle.backends.interface import Setup
from treadle.backends.operands import Matrix
from treadle.backends.registry import BACKENDS
from treadle.backends.step import Limits
from treadle.config.pooling import POOLING_FILES
from treadle.model.linears import int8_matrices, mark_sensitive
from treadle.model.loading import Loader, packed_name
from treadle.model.parameters import Linear, MatrixSpec, VectorSpec
from treadle.model.spec import Spec
from treadle.runtime.calibration.calibrate import calibrate
from treadle.runtime.memory import Precision, context_for
from treadle.runtime.placement import threads_for
from treadle.runtime.settings import Settings
from treadle.runtime.source import VOCAB_FILE, Source
from treadle.weights.formats import Rotated
from treadle.weights.manifest import SMALL_FILES, BuildTarget, Manifest, file_digest
from treadle.weights.writer import TensorWriter
from treadle_common import atomic
from treadle_common.errors import UserError

NamedTensors = Iterator[tuple[str, torch.Tensor]]


def convert(source: Source, output: Path, settings: Settings) -> None:
    if source.manifest:
        raise UserError(f"{source.folder} is already converted; convert the model that it came from")

    if source.spec.pooling and settings.quant == "int4":
        raise UserError("int4 is calibrated on text that a model writes, and this one only pools; use --quant int8")

    def tensors() -> list[NamedTensors]:
        return [_converted(source, settings, calibrate(source, settings) if settings.quant == "int4" else {})]

    _write(source, output, settings, None, tensors)


def build(source: Source, output: Path, settings: Settings) -> None:
    if source.is_engine:
        raise UserError(f"{source.folder} is already an engine; build from its checkpoint")
    if settings.device != "cpu":
        raise UserError(f"only the CPU has engines; on {settings.device}, give the checkpoint to --model")
    context = context_for(settings, source.spec)
    target = BuildTarget(device="cpu", plan=settings.plan, max_context=context, max_batch_size=settings.max_batch_size)
    precision = Precision(settings, source.dtype)
    whole = mark_sensitive(source.spec, int8_matrices(source.spec, source.manifest, settings.quant))
    specs = [whole.shard(precision.shard(rank)) for rank in range(settings.plan.world_size)]
    backend = BACKENDS["cpu"].make(Setup(Limits(1, 1, 1, {}), precision.dtype, threads=threads_for(settings.threads)))

    def tensors() -> list[NamedTensors]:
        return [_packed(spec, source.loader(backend, settings.quant)) for spec in specs]

    _write(source, output, settings, target, tensors)


def _converted(source: Source, settings: Settings, calibrated: Mapping[Linear, Rotated]) -> NamedTensors:
    """Keeps the source's names, so that the family reads both alike."""
    tensors, precision = source.tensors, Precision(settings, source.dtype)
    kernels = Kernels(threads_for(settings.threads))
    for weight in source.spec.weights():
        if isinstance(weight, VectorSpec):
            yield weight.name, tensors.floats(weight.name, weight.shape)
    # A tied head and embedding are written once, unless their formats differ.
    distinct = {(linear, matrix.format(precision.scheme)): matrix for linear, matrix in _linears(source.spec)}
    for (linear, format), matrix in distinct.items():
        name = f"{linear.name}.weight"
        if format:
            # No text passes through an MTP layer, or fits the head.
            fitted = calibrated.get(linear) or KERNELS[format].quantize_weights(
                kernels, tensors.floats(name, linear.shape)
            )
            yield from fitted.stored(linear.name).items()
        elif matrix.role == "exact" or settings.dtype == "auto":
            yield name, tensors.floats(name, linear.shape)
        else:
            yield name, tensors.floats(name, linear.shape).to(precision.dtype)
        if linear.bias:
            yield f"{linear.name}.bias", tensors.floats(f"{linear.name}.bias", linear.shape[:1])


def _packed(model: Spec, load: Loader) -> NamedTensors:
    for spec in model.weights():
        if isinstance(spec, VectorSpec):
            yield spec.name, load.vector(spec)
        elif isinstance(held := load.table(spec) if spec.role == "embedding" else load.matrix(spec), Matrix):
            yield from ((f"{packed_name(spec)}.{role}", tensor) for role, tensor in held.tensors.items())
        else:
            yield f"{spec.first.linear.name}.weight", held


def _linears(spec: Spec) -> Iterator[tuple[Linear, MatrixSpec]]:
    matrices = (matrix for matrix in spec.weights() if isinstance(matrix, MatrixSpec))
    return ((part.linear, matrix) for matrix in matrices for parts in matrix.stack for part in parts)


def _write(
    source: Source,
    output: Path,
    settings: Settings,
    target: BuildTarget | None,
    prepare: Callable[[], Sequence[NamedTensors]],
) -> None:
    """`prepare` gives each rank's tensors. It may take long, so it is called once `output` is known to be usable."""
    source.tokenizer()  # A broken one is refused before the long work.
    names = [*SMALL_FILES, *(POOLING_FILES if source.spec.pooling else ())]
    small_files = {name: source.folder / name for name in names if (source.folder / name).exists()}
    small_files |= {VOCAB_FILE: source.vocab_file} if source.vocab_file else {}
    most_tensors = 3 * len(dict(_linears(source.spec))) + 2 * sum(1 for _ in source.spec.weights())
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(atomic.new_folder(output))
        tensors_by_rank = prepare()
        stack.enter_context(source.progress("Building" if target else "Converting"))
        spared = int8_matrices(source.spec, source.manifest, settings.quant) if target else ()
        manifest = Manifest(
            quant=settings.quant, dtype=settings.dtype, engine=target, files={}, tensors={}, int8_matrices=spared
        )
        for rank, tensors in enumerate(tensors_by_rank):
            with (folder / manifest.weights_file(rank)).open("wb") as file:
                writer = TensorWriter(file, most_tensors)
                for name, tensor in tensors:
                    writer.add(name, tensor)
                    del tensor  # Or it would stay in memory while the next is made.
                writer.finish()
            manifest.tensors.update((manifest.key(name, rank), value) for name, value in writer.checksums.items())
        for name, path in small_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            manifest.files[name] = file_digest(shutil.copyfile(path, folder / name))
        manifest.write(folder)
