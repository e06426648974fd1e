"""`treadle bench`"""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle import progress
from treadle.cli import bench_url
from treadle.cli.shared_flags import ModelFlags
from treadle.measure.llama_cpp import GGUF_TYPES, LlamaCpp
from treadle.step import pages_for
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Options:
    """Measures prefill and decode in tokens a second. With --peer, llama.cpp runs in turn with the same threads.

    With --url it measures a server under load instead; `treadle bench --url URL --help` lists those flags.
    """

    prompt_tokens: int = flag("The length of the prefill.", default=512, minimum=1)
    new_tokens: int = flag("The length of the decode.", default=128, minimum=1)
    batch_size: int = flag("How many requests decode at once.", default=1, minimum=1)
    context: int = flag("Tokens in each request's cache when the decode starts.", default=0, minimum=0)
    only: Literal["prefill", "decode"] | None = flag("Measure just this.", default=None)
    rounds: int = flag("How often each runs; the median counts.", default=5, minimum=1)
    peer: Path | None = flag("A folder that holds llama-bench, or has it in bin or build/bin.", default=None)
    peer_model: Path | None = flag("The same model as GGUF. Default: PEER/NAME-Q8_0.gguf, -Q4_0 or -f16.", default=None)
    json: bool = flag("Print one JSON object.", default=False)
    model: ModelFlags


def run(argv: list[str]) -> None:
    if bench_url.is_meant(argv):
        bench_url.run(argv)
        return
    options = command.parse(Options, argv, "treadle bench --model NAME_OR_FOLDER [--peer PATH] [flags]")
    if options.peer_model and not options.peer:
        raise UserError("--peer-model needs --peer, the folder of llama.cpp")
    report = _measure(options)
    print(json.dumps(report) if options.json else _table(report))


def _peer(options: Options, name: str, weight_format: str) -> LlamaCpp | None:
    if options.peer is None:
        return None
    file = f"{os.path.basename(os.path.abspath(name))}-{GGUF_TYPES.get(weight_format, 'f16')}.gguf"
    return LlamaCpp.find(options.peer, options.peer_model or options.peer / file)


def _measure(options: Options) -> dict[str, Any]:
    llm = options.model.load()

    from treadle.measure import speed  # Imports torch, which --help should not wait for.
    from treadle.placement import threads_for

    placement, plan, name = llm._runtime.placement, llm._runtime.settings.plan, llm._runtime.source.name
    ours, peer = speed.Workloads(llm), _peer(options, name, placement.weight_format)
    sizes = {"prefill": (options.prompt_tokens,), "decode": (options.new_tokens, options.batch_size, options.context)}
    sizes = {work: each for work, each in sizes.items() if options.only in (None, work)}
    if max(each[0] + sum(each[2:]) for each in sizes.values()) >= llm.max_context:
        raise UserError(
            f"--prompt-tokens, and --new-tokens with --context, must be under the context of {llm.max_context}"
        )
    if options.batch_size > placement.limits.sequences * plan.attn_dp_size:
        raise UserError(f"--batch-size {options.batch_size} needs as large a --max-batch-size")
    pages = -(-options.batch_size // plan.attn_dp_size) * pages_for(options.context + options.new_tokens)
    if "decode" in sizes and pages > placement.limits.pages:
        raise UserError(f"the batch would run in waves; set --kv-cache-bytes to {pages * placement.page_bytes} or more")
    peer_threads = threads_for(placement.threads * plan.world_size)
    report: dict[str, Any] = {"model": name, "threads": placement.threads, "active_bytes": placement.active_bytes}
    bandwidth = speed.Bandwidth(placement.threads) if placement.device.type == "cpu" and "decode" in sizes else None
    with progress.bar("Measuring", options.rounds * len(sizes), "run") as bar:
        for work, each in sizes.items():
            own = functools.partial(getattr(ours, work), *each)
            own()  # The warm-up.
            if bandwidth and work == "decode":
                own = functools.partial(bandwidth.around, own)
            theirs = [functools.partial(getattr(peer, work), peer_threads, *each)] if peer else []
            speeds = speed.in_turns(options.rounds, lambda run=own: [run()], *theirs, on_round=bar.update)  # type: ignore[misc]
            report[work] = dict(zip(("tokens", "batch_size", "context"), each, strict=False)) | {"treadle": speeds[0]}
            if peer:
                report[work] |= {"llama_cpp": speeds[1], "ratio": speeds[0] / speeds[1]}
    if bandwidth:
        report["memory_bandwidth"] = bandwidth.bytes_a_second()
        undrafted = 1 - llm._engine.accepted / ((1 + options.rounds) * options.batch_size * options.new_tokens)
        report["bandwidth_share"] = bandwidth.share(ours.step_bytes(*sizes["decode"]) * undrafted / options.batch_size)
    return report


def _table(report: dict[str, Any]) -> str:
    rows = {name: report[name] for name in ("prefill", "decode") if name in report}
    has_peer = any("ratio" in row for row in rows.values())
    lines = [f"{'tokens/s':<14}{'Treadle':>10}" + (f"{'llama.cpp':>12}{'ratio':>9}" if has_peer else "")]
    for name, row in rows.items():
        beside = f"{row['llama_cpp']:>12.1f}{row['ratio']:>8.2f}x" if has_peer else ""
        lines.append(f"{name + ' ' + str(row['tokens']):<14}{row['treadle']:>10.1f}{beside}")
    if "bandwidth_share" in report:
        lines.append(
            f"Decode reads a token's weights and the cache at {report['bandwidth_share']:.0%} of the "
            f"measured memory bandwidth, {report['memory_bandwidth'] / 1e9:.1f} GB/s."
        )
    return "\n".join(lines)
