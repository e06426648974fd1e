"""Settles every `auto`: the device, the backend, the number formats, and what fits in memory."""

import gc
import logging
from dataclasses import dataclass

import torch

from treadle.backends.interface import Backend, Formats
from treadle.models.spec import MatrixSpec, Spec
from treadle.models.weights import keeps_int8
from treadle.quant import int4, int8
from treadle.settings import BackendName, Settings
from treadle.step import PAGE_SIZE, Limits, pages_for
from treadle_common import host
from treadle_common.errors import UserError

_log = logging.getLogger("treadle")

_DEFAULT_CACHE_BYTES = 4 << 30
_OWN_BACKENDS: dict[str, BackendName] = {"auto": "cpu", "cpu": "cpu", "cuda": "cuda", "npu": "ascend"}


@dataclass(frozen=True)
class Seat:
    """Where a rank runs, and how many ranks share its machine and its CPUs."""

    rank: int = 0
    local_rank: int = 0
    on_host: int = 1
    on_cpus: int = 1


@dataclass(frozen=True)
class Footprint:
    weight_format: str
    weight_bytes: int
    active_bytes: int
    """Of the weights that one token reads."""
    token_bytes: int
    """Of the cache."""
    bytes_per_weight: float
    """In a feed-forward matrix."""


@dataclass(frozen=True)
class Placement:
    device: torch.device
    backend: BackendName
    threads: int
    formats: Formats
    limits: Limits
    weight_format: str
    weight_bytes: int
    active_bytes: int
    page_bytes: int

    @property
    def cache_bytes(self) -> int:
        return self.limits.pages * self.page_bytes


def formats_for(settings: Settings, stored: torch.dtype) -> Formats:
    """`stored` is the checkpoint's dtype."""
    on_cpu = settings.device in ("auto", "cpu")
    quantised, narrow = settings.quant != "none" and (settings.quant != "auto" or on_cpu), settings.quant == "int4"
    if narrow and _backend(settings) not in ("cpu", "reference"):
        raise UserError(f"the {_backend(settings)} backend has no int4; use --quant int8 or none, or --device cpu")
    dtype: torch.dtype = stored if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if dtype == torch.float8_e4m3fn:
        dtype = torch.bfloat16
    if on_cpu and settings.dtype == "auto":
        dtype = torch.float32  # The kernels leave narrower weights as they are, which is exact.
    return Formats(quantised, dtype, torch.float16 if on_cpu and settings.dtype != "float32" else dtype, narrow)


def threads_for(requested: int | None) -> int:
    allowed = host.allowed_cpus()
    return int(min(requested or allowed, allowed))


def context_for(settings: Settings, spec: Spec) -> int:
    context = settings.max_context or spec.context
    if context > spec.context:
        raise UserError(f"--max-context {context} is more than the {spec.context} positions that this model has")
    return context


def footprint(spec: Spec, stored: torch.dtype, settings: Settings) -> Footprint:
    formats = formats_for(settings, stored)
    stays = _backend(settings) == "cpu" and formats.dtype == torch.float32 and stored != torch.float8_e4m3fn
    held = stored if stays else formats.dtype
    wide = int8.BYTES_PER_WEIGHT if formats.int8 else held.itemsize
    each = int4.BYTES_PER_WEIGHT if formats.int4 else wide
    matrices = (weight for weight in spec.weights() if isinstance(weight, MatrixSpec))
    exact = 4 if _backend(settings) == "cuda" else held.itemsize
    matrix_bytes = int(sum(m.size * (exact if m.exact else wide if keeps_int8(m) else each) for m in matrices))
    rows = spec.embedding_rows or slice(0, spec.vocabulary)
    # On a CPU the embedding stays in its file.
    table_bytes = (rows.stop - rows.start) * spec.width * held.itemsize * (settings.device not in ("auto", "cpu"))
    if formats.int4 and (spec.embedding_rows or spec.head.stack[0][0] != spec.embedding):
        table_bytes = int((rows.stop - rows.start) * spec.width * (4 if spec.embedding_rows else wide))
    return Footprint(
        weight_format="int4" if formats.int4 else "int8" if formats.int8 else _name(held),
        weight_bytes=matrix_bytes + table_bytes,
        active_bytes=int(matrix_bytes - spec.idle_weights() * each),
        token_bytes=spec.cached_values * formats.cache.itemsize,
        bytes_per_weight=each,
    )


def place(spec: Spec, stored: torch.dtype, settings: Settings, seat: Seat, draft: Spec | None = None) -> Placement:
    """`spec` is this rank's slice."""
    device, memory = _device(settings, seat)
    sizes = [footprint(each, stored, settings) for each in (spec, draft) if each]
    weight_bytes, page_bytes = sum(s.weight_bytes for s in sizes), sum(s.token_bytes for s in sizes) * PAGE_SIZE
    formats = formats_for(settings, stored)
    if weight_bytes > memory:
        raise UserError(
            f"the model is too big for the memory: its weights need {_format_bytes(weight_bytes)}, and "
            f"{_format_bytes(memory)} is available; use {'' if formats.int8 else '--quant int8 or '}a smaller model"
        )
    spare = memory - weight_bytes
    if device.type == "cpu":
        usual = min(spare // 2, max(pages_for(context_for(settings, spec)) * page_bytes, _DEFAULT_CACHE_BYTES))
    else:
        usual = max(int(memory * settings.memory_fraction) - weight_bytes, 0)
    return Placement(
        device=device,
        backend=_backend(settings),
        threads=threads_for(settings.threads or max(host.allowed_cpus() // seat.on_cpus, 1)),
        formats=formats,
        limits=_limits(spec, settings, page_bytes, settings.kv_cache_bytes or usual, spare),
        weight_format=sizes[0].weight_format,
        weight_bytes=weight_bytes,
        active_bytes=sizes[0].active_bytes,
        page_bytes=page_bytes,
    )


def make_backend(placement: Placement, settings: Settings) -> Backend:
    # Imported late, so that the reference backend runs from a checkout whose kernels were never built.
    if placement.backend == "cpu":
        from treadle.backends.cpu.backend import CpuBackend

        return CpuBackend(placement.formats, placement.limits, placement.threads, settings.exe_mode == "eager")
    if placement.backend == "ascend":
        from treadle.backends.ascend.backend import AscendBackend

        return AscendBackend(
            placement.formats, placement.limits, placement.device, settings.exe_mode, settings.switches
        )
    if placement.backend == "cuda":
        from treadle.backends.cuda.backend import CudaBackend

        return CudaBackend(placement.formats, placement.limits, placement.device, settings.exe_mode == "eager")
    from treadle.backends.reference import ReferenceBackend

    return ReferenceBackend(placement.formats, placement.limits, placement.device)


def report(placement: Placement, spec: Spec, settings: Settings, backend: Backend) -> None:
    """Logs what runs. Whatever the user did not ask for and would not expect is a warning, which shows by default."""
    if placement.threads < (settings.threads or 0):
        _log.warning("using %d threads, not %d: this process may use no more CPUs", placement.threads, settings.threads)
    cache = _format_bytes(placement.cache_bytes)
    if placement.limits.context < (settings.max_context or spec.context):
        _log.warning("the context is cut to %d tokens, all that a cache of %s holds", placement.limits.context, cache)
    summary = (
        f"{backend.description}, {placement.weight_format} weights ({_format_bytes(placement.weight_bytes)}), "
        f"{_name(placement.formats.cache)} cache (up to {cache})"
    )
    if settings.plan.world_size > 1:
        summary += f", on each of {settings.plan.world_size} ranks"
    if settings.next_n:
        summary += f", up to {settings.next_n} drafts by {settings.drafter}"
    _log.log(logging.INFO if backend.is_tuned or settings.backend == "reference" else logging.WARNING, summary)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _format_bytes(size: int) -> str:
    unit, scale = next(((unit, scale) for unit, scale in (("GB", 1e9), ("MB", 1e6)) if size >= scale), ("kB", 1e3))
    return f"{size / scale:,.1f} {unit}"


def _backend(settings: Settings) -> BackendName:
    return _OWN_BACKENDS[settings.device] if settings.backend == "auto" else settings.backend


def _device(settings: Settings, seat: Seat) -> tuple[torch.device, int]:
    """The device, and the memory that this rank may take on it."""
    if settings.device in ("auto", "cpu"):
        return torch.device("cpu"), host.available_memory() // seat.on_host
    if _backend(settings) not in ("reference", _OWN_BACKENDS[settings.device]):
        raise UserError(f"--backend {settings.backend} cannot run on --device {settings.device}")
    if settings.device == "npu":
        from treadle.backends.ascend.device import free_memory, open_device

        device = open_device(seat.local_rank)
        return device, free_memory(device)
    if not torch.cuda.is_available():
        raise UserError("--device cuda needs an NVIDIA GPU and a CUDA build of torch, and torch sees no GPU")
    if seat.on_host > torch.cuda.device_count():
        raise UserError(f"{seat.on_host} ranks need a GPU each, and torch sees {torch.cuda.device_count()}")
    if settings.plan.world_size > 1:
        torch.cuda.set_device(seat.local_rank)
    # A model that was dropped still counts as used while a cycle or torch's allocator holds it.
    gc.collect()
    torch.cuda.empty_cache()
    return torch.device("cuda", torch.cuda.current_device()), torch.cuda.mem_get_info()[0]


def _limits(spec: Spec, settings: Settings, page_bytes: int, budget: int, spare: int) -> Limits:
    """The cache always holds one whole context, so any request that is accepted can finish."""
    context = context_for(settings, spec)
    one_context = pages_for(context) * page_bytes
    if budget > spare:
        raise UserError(f"--kv-cache-bytes {budget} is more than the {_format_bytes(spare)} of memory that is left")
    pages = min(budget // page_bytes, settings.max_batch_size * pages_for(context))
    if budget < one_context:
        if settings.max_context or not pages:
            needed = one_context if settings.max_context else page_bytes
            raise UserError(
                f"a cache of {budget} bytes cannot hold {settings.max_context or PAGE_SIZE} tokens; "
                f"set --kv-cache-bytes to {needed} or more, or lower --max-context"
            )
        context = pages * PAGE_SIZE
    return Limits(settings.max_step_tokens, min(settings.max_batch_size, settings.max_step_tokens), context, pages)
