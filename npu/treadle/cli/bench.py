"""`treadle bench`"""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle.bench.llama_cpp import GGUF_TYPES, LlamaCpp
from treadle.cli import bench_url
from treadle.cli.loading import load
from treadle.config.options import Options
from treadle.runtime import progress
from treadle.runtime.settings import resolve
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Flags:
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
    model: Options


def run(argv: list[str]) -> None:
    if bench_url.is_meant(argv):
        bench_url.run(argv)
        return
    flags = command.parse(Flags, argv, "treadle bench --model NAME_OR_FOLDER [--peer PATH] [flags]")
    if flags.peer_model and not flags.peer:
        raise UserError("--peer-model needs --peer, the folder of llama.cpp")
    report = _measure(flags)
    print(json.dumps(report) if flags.json else _table(report))


def _peer(flags: Flags, name: str, weight_format: str) -> LlamaCpp | None:
    if flags.peer is None:
        return None
    file = f"{os.path.basename(os.path.abspath(name))}-{GGUF_TYPES.get(weight_format, 'f16')}.gguf"
    return LlamaCpp.find(flags.peer, flags.peer_model or flags.peer / file)


def _measure(flags: Flags) -> dict[str, Any]:
    runtime = load(resolve(flags.model, uses=()))

    from treadle.bench import speed  # Imports torch, which --help should not wait for.
    from treadle.runtime.placement import threads_for

    placement, plan, name = runtime.placement, runtime.settings.plan, runtime.source.name
    ours, peer = speed.Workloads(runtime), _peer(flags, name, placement.precision.name)
    sizes = {"prefill": (flags.prompt_tokens,), "decode": (flags.new_tokens, flags.batch_size, flags.context)}
    sizes = {work: each for work, each in sizes.items() if flags.only in (None, work)}
    if max(each[0] + sum(each[2:]) for each in sizes.values()) >= runtime.prompts.context:
        raise UserError(
            f"--prompt-tokens, and --new-tokens with --context, must be under the context of {runtime.prompts.context}"
        )
    if flags.batch_size > placement.limits.sequences * plan.attn_dp_size:
        raise UserError(f"--batch-size {flags.batch_size} needs as large a --max-batch-size")
    tokens, requests = flags.context + flags.new_tokens, -(-flags.batch_size // plan.attn_dp_size)
    needed = {state: requests * state.blocks_for(tokens, placement.limits.tokens) for state in placement.block_bytes}
    if "decode" in sizes and any(count > placement.limits.blocks[state] for state, count in needed.items()):
        enough = len(needed) * max(count * placement.block_bytes[state] for state, count in needed.items())
        raise UserError(f"the batch would run in waves; set --kv-cache-bytes to {enough} or more")
    peer_threads = threads_for(placement.threads * plan.world_size)
    report: dict[str, Any] = {"model": name, "threads": placement.threads, "active_bytes": placement.active_bytes}
    bandwidth = speed.Bandwidth(placement.threads) if placement.device.type == "cpu" and "decode" in sizes else None
    with progress.bar("Measuring", flags.rounds * len(sizes), "run") as bar:
        for work, each in sizes.items():
            own = functools.partial(getattr(ours, work), *each)
            own()  # The warm-up.
            if bandwidth and work == "decode":
                own = functools.partial(bandwidth.around, own)
            theirs = [functools.partial(getattr(peer, work), peer_threads, *each)] if peer else []
            speeds = speed.in_turns(flags.rounds, lambda run=own: [run()], *theirs, on_round=bar.update)  # type: ignore[misc]
            report[work] = dict(zip(("tokens", "batch_size", "context"), each, strict=False)) | {"treadle": speeds[0]}
            if peer:
                report[work] |= {"llama_cpp": speeds[1], "ratio": speeds[0] / speeds[1]}
    if bandwidth:
        report["memory_bandwidth"] = bandwidth.bytes_a_second()
        undrafted = 1 - runtime.engine.accepted / ((1 + flags.rounds) * flags.batch_size * flags.new_tokens)
        report["bandwidth_share"] = bandwidth.share(ours.step_bytes(*sizes["decode"]) * undrafted / flags.batch_size)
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
