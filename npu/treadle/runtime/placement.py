"""Settles what depends on the machine: the device, the threads, and what fits in memory."""

import gc
import logging
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from treadle.backends.interface import AnyBackend
from treadle.backends.operands import LatentHeads, TokenSpec
from treadle.backends.step import Limits, State, pages_for
from treadle.model.linears import linears
from treadle.model.spec import Spec
from treadle.runtime.memory import Precision, context_for, dtype_name, sequence_bytes, share_cache
from treadle.runtime.settings import OWN_BACKENDS, Settings
from treadle_common import host
from treadle_common.errors import UserError

_log = logging.getLogger("treadle")

_DEFAULT_CACHE_BYTES = 4 << 30


@dataclass(frozen=True)
class RankInfo:
    """Where a rank runs, and how many ranks share its machine and its CPUs."""

    rank: int = 0
    local_rank: int = 0
    on_host: int = 1
    on_cpus: int = 1


@dataclass(frozen=True)
class Placement:
    device: torch.device
    threads: int
    precision: Precision
    limits: Limits
    weight_bytes: int
    active_bytes: int
    block_bytes: Mapping[State, int]
    guest_contexts: int = 0

    @property
    def cache_bytes(self) -> int:
        limits = self.limits
        guests = self.guest_contexts * sequence_bytes(self.block_bytes, limits.context, limits.tokens)
        return guests + sum(count * self.block_bytes[state] for state, count in limits.blocks.items())


def threads_for(requested: int | None) -> int:
    return int(min(requested or host.allowed_cores(), host.allowed_cpus()))


def place(models: Sequence[tuple[Spec, Precision]], settings: Settings, where: RankInfo) -> Placement:
    """`models` has this rank's slice of the model, and then the draft model if there is one."""
    (spec, precision), (device, memory) = models[0], _device(settings, where)
    weight_bytes = sum(sizes.weight_bytes(each) + sizes.table_bytes(each) for each, sizes in models)
    if (spare := memory - weight_bytes) < 0:
        cure = "--quant int8 or " * (settings.quant == "none")
        raise UserError(
            f"the model is too big for the memory: its weights need {_format_bytes(weight_bytes)}, and "
            f"{_format_bytes(memory)} is available; use {cure}a smaller model"
        )
    caches = [cache for each, _ in models for cache in each.state()]
    states = (state for each, _ in models for state in each.all_states or [cache.state for cache in each.state()])
    block_bytes = precision.block_bytes(caches, states)
    if settings.kv_cache_dtype == "int8" and any(isinstance(each, LatentHeads | TokenSpec) for each in caches):
        raise UserError("--kv-cache-dtype int8 is not implemented for latent attention, whose cache is small already")
    context = context_for(settings, spec)
    threads = threads_for(settings.threads or max(host.allowed_cores() // where.on_cpus, 1))
    if spec.is_encoder:  # A step holds a whole text, and its pages are scratch space.
        tokens = max(settings.max_step_tokens, context)
        texts = min(settings.max_batch_size, tokens)
        limits = Limits(tokens, texts, context, dict.fromkeys(block_bytes, pages_for(tokens) + texts))
        return Placement(device, threads, precision, limits, weight_bytes, precision.active_bytes(spec), block_bytes)
    guests = settings.plan.guest_contexts
    if device.type == "cpu":
        whole = len(block_bytes) * sequence_bytes(block_bytes, context, settings.max_step_tokens)
        usual = min(spare // 2, max((1 + guests) * whole, _DEFAULT_CACHE_BYTES))
    else:
        usual = max(int(memory * settings.memory_fraction) - weight_bytes, 0)
    if (budget := settings.kv_cache_bytes or usual) > spare:
        raise UserError(f"--kv-cache-bytes {budget} is more than the {_format_bytes(spare)} of memory that is left")
    limits = share_cache(block_bytes, budget, context, settings)
    return Placement(
        device, threads, precision, limits, weight_bytes, precision.active_bytes(spec), block_bytes, guests
    )


def check_own_device(device: torch.device, where: RankInfo, all_gather: Callable[[str], list[str]]) -> None:
    """A rank that sees too few devices to take that of its local rank must not have taken another rank's."""
    if device.type == "cuda":
        name = str(torch.cuda.get_device_properties(device).uuid)  # In a cgroup of its own, each GPU is number 0.
    else:
        name = f"{socket.gethostname()} {os.getenv('ASCEND_RT_VISIBLE_DEVICES')} {device}"
    if all_gather(name).count(name) > 1 and device.index not in (None, where.local_rank):
        kind = "a GPU" if device.type == "cuda" else "an NPU"
        raise UserError(f"{where.on_host} ranks need {kind} each, and two of them share {device}; show them more")


def report(placement: Placement, spec: Spec, settings: Settings, backend: AnyBackend, remarks: Sequence[str]) -> None:
    """Logs what runs. Whatever the user did not ask for and would not expect is a warning, which shows by default."""
    if placement.threads < (settings.threads or 0):
        _log.warning("using %d threads, not %d: this process may use no more CPUs", placement.threads, settings.threads)
    cache, precision = _format_bytes(placement.cache_bytes), placement.precision
    if placement.limits.context < context_for(settings, spec):
        _log.warning("the context is cut to %d tokens, all that a cache of %s holds", placement.limits.context, cache)
    formats = {each.kept for each in linears(spec) if each.kept}
    kept = sorted({each.name for each in formats})
    plan = settings.plan
    which = "each" if plan.module_ranks == plan.world_size else "the first"
    parts = [
        backend.description,
        f"{' and '.join(kept) or precision.name} weights ({_format_bytes(placement.weight_bytes)})",
        f"{dtype_name(precision.cache_dtype)} cache (up to {cache})",
        *[f"on {which} of {plan.world_size} ranks"] * (plan.world_size > 1),
        *remarks,
    ]
    is_plain = settings.backend == "reference"
    if backend.fallbacks and not is_plain:
        parts.append(f"in plain torch: {', '.join(sorted(backend.fallbacks))}")
    is_expected = is_plain or (backend.is_tuned and not backend.fallbacks)
    _log.log(logging.INFO if is_expected else logging.WARNING, ", ".join(parts))


def _format_bytes(size: int) -> str:
    unit, scale = next(((unit, scale) for unit, scale in (("GB", 1e9), ("MB", 1e6)) if size >= scale), ("kB", 1e3))
    return f"{size / scale:,.1f} {unit}"


def _device(settings: Settings, where: RankInfo) -> tuple[torch.device, int]:
    """The device, and the memory that this rank may take on it."""
    if settings.device == "cpu":
        return torch.device("cpu"), host.available_memory() // where.on_host
    if settings.backend not in ("reference", OWN_BACKENDS[settings.device]):
        raise UserError(f"--backend {settings.backend} cannot run on --device {settings.device}")
    if settings.device == "npu":
        from treadle.backends.ascend.device import free_memory, open_device

        device = open_device(where.local_rank)
        return device, free_memory(device)
    if not torch.cuda.is_available():
        raise UserError("--device cuda needs an NVIDIA GPU and a CUDA build of torch, and torch sees no GPU")
    if settings.plan.world_size > 1:
        torch.cuda.set_device(where.local_rank % torch.cuda.device_count())  # It may be shown only its own.
    # A model that was dropped still counts as used while a cycle or torch's allocator holds it.
    gc.collect()
    torch.cuda.empty_cache()
    return torch.device("cuda", torch.cuda.current_device()), torch.cuda.mem_get_info()[0]
