"""`convert`, which writes a portable checkpoint, and `build`, which writes an engine. See docs/formats.md."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.library import Kernels
from treadle.backends.cpu.packing import quantize_weights, round_weights
from treadle.backends.interface import Matrix
from treadle.calibration.calibrate import calibrate
from treadle.checkpoint.config import SMALL_FILES
from treadle.checkpoint.manifest import EngineTarget, Manifest, file_digest
from treadle.checkpoint.tensors import ROTATION
from treadle.checkpoint.writer import TensorWriter
from treadle.models.spec import Linear, MatrixSpec, Spec, VectorSpec
from treadle.models.weights import Weights, engine_name, keeps_int8
from treadle.parallel.sharding import shard
from treadle.placement import context_for, formats_for, threads_for
from treadle.quant import int4, int8
from treadle.settings import Quant, Settings
from treadle.source import VOCAB_FILE, Source
from treadle.step import Limits
from treadle_common import atomic
from treadle_common.errors import UserError

NamedTensors = Iterator[tuple[str, torch.Tensor]]


def convert(source: Source, output: Path, settings: Settings) -> None:
    if source.manifest:
        raise UserError(f"{source.folder} is already converted; convert the model that it came from")

    def tensors() -> list[NamedTensors]:
        return [_converted(source, settings, calibrate(source, settings) if settings.quant == "int4" else {})]

    _write(source, output, settings, None, tensors)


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
    _write(source, output, settings, target, lambda: [_packed(spec, weights) for spec in specs])


def _converted(source: Source, settings: Settings, calibrated: Mapping[Linear, int4.Int4Weight]) -> NamedTensors:
    """Keeps the source's names, so that the family reads both alike."""
    spec, tensors, formats = source.spec, source.tensors, formats_for(settings, source.dtype)
    kernels, linears = Kernels(threads_for(settings.threads)), _linears(spec)

    def floats(linear: Linear, narrow: bool) -> tuple[str, torch.Tensor]:
        weight = tensors.floats(f"{linear.name}.weight", linear.shape)
        return f"{linear.name}.weight", weight.to(formats.dtype) if narrow and settings.dtype != "auto" else weight

    if formats.int4:
        linears[spec.embedding] = False
    else:
        yield floats(spec.embedding, narrow=True)
    if formats.int8:
        yield ROTATION, int8.SIGNS
    for linear, exact in linears.items():
        if formats.int4 and not exact and not keeps_int8(MatrixSpec([[linear]])):
            # No text passes through an MTP layer.
            narrow = calibrated.get(linear) or round_weights(kernels, floats(linear, narrow=False)[1])
            parts = {"int4": narrow.values, "scale": narrow.scales, "unit": narrow.units}
            yield from ((f"{linear.name}.weight_{role}", tensor) for role, tensor in parts.items())
        elif formats.int8 and not exact:
            weight = quantize_weights(kernels, floats(linear, narrow=False)[1])
            yield from ((f"{linear.name}.weight_int8", weight.values), (f"{linear.name}.weight_scale", weight.scales))
        elif linear != spec.embedding:
            yield floats(linear, narrow=not exact)
        if linear.bias:
            yield f"{linear.name}.bias", tensors.floats(f"{linear.name}.bias", linear.shape[:1])
    for vector in spec.weights():
        if isinstance(vector, VectorSpec):
            yield vector.name, tensors.floats(vector.name, (vector.size,))


def _packed(model: Spec, weights: Weights) -> NamedTensors:
    def named(name: str, matrix: Matrix) -> NamedTensors:
        return ((f"{name}.{role}", tensor) for role, tensor in matrix.tensors.items())

    table = weights.table(model)
    if not isinstance(table, Matrix):
        yield f"{model.embedding.name}.weight", table
    elif model.head.stack[0][0] != model.embedding:
        yield from named(engine_name(MatrixSpec([[model.embedding]])), table)
    del table
    for spec in model.weights():
        if isinstance(spec, VectorSpec):
            yield spec.name, weights.vector(spec)
        else:
            yield from named(engine_name(spec), weights.matrix(spec))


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
    prepare: Callable[[], Sequence[NamedTensors]],
) -> None:
    """`prepare` gives each rank's tensors. It may take long, so it is called once `output` is known to be usable."""
    source.tokenizer()  # A broken one is refused before the long work.
    small_files = {name: source.folder / name for name in SMALL_FILES if (source.folder / name).exists()}
    small_files |= {VOCAB_FILE: source.vocab_file} if source.vocab_file else {}
    formats = formats_for(settings, source.dtype)
    most_tensors = (2 + formats.int4) * len(_linears(source.spec)) + 2 * sum(1 for _ in source.spec.weights())
    quant: Quant = "int4" if formats.int4 else "int8" if formats.int8 else "none"
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(atomic.new_folder(output))
        tensors_by_rank = prepare()
        stack.enter_context(source.progress("Building" if target else "Converting"))
        manifest = Manifest(quant=quant, dtype=settings.dtype, engine=target, files={}, tensors={})
        for rank, tensors in enumerate(tensors_by_rank):
            with (folder / manifest.weights_file(rank)).open("wb") as file:
                writer = TensorWriter(file, most_tensors)
                for name, tensor in tensors:
                    writer.add(name, tensor)
                    del tensor  # Or it would stay in memory while the next is made.
                writer.finish()
            manifest.tensors.update((manifest.key(name, rank), value) for name, value in writer.checksums.items())
        for name, path in small_files.items():
            manifest.files[name] = file_digest(shutil.copyfile(path, folder / name))
        manifest.write(folder)
