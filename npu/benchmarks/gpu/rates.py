"""The rates of one model with random weights, in Treadle or in transformers, and the time of Treadle's kernels."""

import collections
import functools
import json
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu.jobs import Link
from benchmarks.transformers_peer import TransformersPeer
from treadle.bench.speed import Workloads
from treadle.config.options import Options
from treadle.runtime.runtime import Runtime
from treadle.runtime.settings import resolve

_PROFILED_STEPS = 16
_CACHE_BYTES = 3 << 30


@dataclass(frozen=True, kw_only=True)
class Sizes:
    device: str
    batch_sizes: Sequence[int]
    new_tokens: int
    prompt_tokens: int
    rounds: int


def time_treadle(folder: Path, quant: str, sizes: Sizes, link: Link) -> None:
    options = Options(
        model=folder,
        set=["model_config.with_ckpt=false"],
        device=sizes.device,  # type: ignore[arg-type]
        quant=quant,  # type: ignore[arg-type]
        dtype="bfloat16",
        max_batch_size=max(sizes.batch_sizes),
        max_step_tokens=max(sizes.prompt_tokens, *sizes.batch_sizes),
        max_context=max(sizes.prompt_tokens, sizes.new_tokens) + 2,
        kv_cache_bytes=_CACHE_BYTES if sizes.device == "cuda" else None,
    )
    ours = Workloads(runtime := Runtime(resolve(options, uses=())))
    fields = {"model": folder.name, "quant": quant, "engine": "Treadle"}
    runs = {f"decode {size}": functools.partial(ours.decode, sizes.new_tokens, size) for size in sizes.batch_sizes}
    runs[f"prefill {sizes.prompt_tokens}"] = functools.partial(ours.prefill, sizes.prompt_tokens)
    for work, run in runs.items():
        run()
        link.report("rate", **fields, work=work, bytes=runtime.placement.active_bytes, **_rates(run, sizes, link))
    if sizes.device == "cuda":
        runs |= {f"decode {size}": functools.partial(ours.decode, _PROFILED_STEPS, size) for size in sizes.batch_sizes}
        _kernels(lambda: torch.ones(1, device="cuda").item(), 1)  # The profiler is slow to start.
        with link.alone():
            for work, run in runs.items():
                steps = _PROFILED_STEPS if work.startswith("decode") else 1
                link.report("profile", **fields, work=work, kernels=_kernels(run, steps))


def time_transformers(folder: Path, sizes: Sizes, link: Link) -> None:
    """Each workload takes long to compile, so the batch of 1, which no aim compares, comes last."""
    peer = TransformersPeer(folder, torch.device(sizes.device), torch.bfloat16)
    makers = {f"decode {size}": functools.partial(peer.decoder, size, sizes.new_tokens) for size in sizes.batch_sizes}
    makers[f"prefill {sizes.prompt_tokens}"] = functools.partial(peer.prefiller, sizes.prompt_tokens)
    for work in sorted(makers, key=lambda work: work == "decode 1"):
        rates, fields = _rates(makers[work](), sizes, link), {"model": folder.name, "quant": "none", "work": work}
        link.report("rate", **fields, engine="transformers", compiled=peer.is_compiled, **rates)


def _rates(run: Callable[[], float], sizes: Sizes, link: Link) -> dict[str, object]:
    with link.alone():
        rates = [run() for _ in range(sizes.rounds)]
    return {"rate": statistics.median(rates), "rounds": rates}


def _kernels(run: Callable[[], object], steps: int) -> list[dict[str, object]]:
    """By name and grid, which tells a kernel's shapes apart: its launches and microseconds in a step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text(encoding="utf-8"))["traceEvents"]
    times = collections.defaultdict(list)
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            times[event["name"], str(event.get("args", {}).get("grid", ""))].append(event["dur"])
    return [
        {"name": name, "grid": grid, "launches": len(own) / steps, "microseconds": sum(own) / steps}
        for (name, grid), own in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]


def describe_card(link: Link) -> None:
    """The bandwidth is nominal, from the memory's clock and width, as that of published shares is."""
    import triton.testing

    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    bandwidth = triton.testing.get_dram_gbps(torch.cuda.current_device()) * 1e9
    link.report("card", name=torch.cuda.get_device_name(), versions=versions, bandwidth=bandwidth)
