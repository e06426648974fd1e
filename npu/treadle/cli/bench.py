"""`treadle bench`"""

import json
import os
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle import progress
from treadle.cli import bench_url
from treadle.cli.shared_flags import ModelFlags
from treadle.measure.llama_cpp import LlamaCpp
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
    rounds: int = flag("How often each runs; the median counts.", default=5, minimum=1)
    peer: Path | None = flag("A folder that holds llama-bench, or has it in bin or build/bin.", default=None)
    peer_model: Path | None = flag("The same model as GGUF. Default: PEER/<model's name>-Q8_0.gguf.", default=None)
    json: bool = flag("Print one JSON object.", default=False)
    model: ModelFlags


def run(argv: list[str]) -> None:
    if bench_url.is_meant(argv):
        bench_url.run(argv)
        return
    options = command.parse(Options, argv, "treadle bench --model NAME_OR_FOLDER [--peer PATH] [flags]")
    report = _measure(options, _peer(options))
    print(json.dumps(report) if options.json else _table(report))


def _peer(options: Options) -> LlamaCpp | None:
    if options.peer is None:
        if options.peer_model:
            raise UserError("--peer-model needs --peer, the folder of llama.cpp")
        return None
    name = os.path.basename(os.path.abspath(options.model.configured[0]))
    kind = "f16" if options.model.quant == "none" else "Q8_0"
    return LlamaCpp.find(options.peer, options.peer_model or options.peer / f"{name}-{kind}.gguf")


def _measure(options: Options, peer: LlamaCpp | None) -> dict[str, Any]:
    from treadle.measure import speed  # Imports torch, which --help should not wait for.

    llm = options.model.load()
    if max(options.prompt_tokens, options.new_tokens) >= llm.max_context:
        raise UserError(f"--prompt-tokens and --new-tokens must be less than the context of {llm.max_context}")
    placement, ours = llm._runtime.placement, speed.Workloads(llm, llm._runtime.source.spec.vocabulary)
    workloads = {
        "prefill": (ours.prefill, options.prompt_tokens, (options.prompt_tokens, 0)),
        "decode": (ours.decode, options.new_tokens, (0, options.new_tokens)),
    }
    report: dict[str, Any] = {"model": llm._runtime.source.name, "threads": placement.threads}
    with progress.bar("Measuring", options.rounds * len(workloads), "run") as bar:
        for name, (workload, tokens, peer_counts) in workloads.items():
            workload(tokens)  # The warm-up.
            own_speeds, peer_speeds = [], []
            for _ in range(options.rounds):
                own_speeds.append(workload(tokens))
                peer_speeds.append(peer.speeds(placement.threads, *peer_counts) if peer else [])
                bar.update()
            report[name] = {"tokens": tokens, "treadle": statistics.median(own_speeds)}
            if peer:
                best = max(map(statistics.median, zip(*peer_speeds, strict=True)))
                report[name] |= {"llama_cpp": best, "ratio": report[name]["treadle"] / best}
    if placement.device.type == "cpu":
        report["memory_bandwidth"] = speed.memory_bandwidth(placement.threads)
        report["bandwidth_share"] = report["decode"]["treadle"] * placement.active_bytes / report["memory_bandwidth"]
    return report


def _table(report: dict[str, Any]) -> str:
    has_peer = "ratio" in report["decode"]
    lines = [f"{'tokens/s':<14}{'Treadle':>10}" + (f"{'llama.cpp':>12}{'ratio':>9}" if has_peer else "")]
    for name in ("prefill", "decode"):
        row = report[name]
        beside = f"{row['llama_cpp']:>12.1f}{row['ratio']:>8.2f}x" if has_peer else ""
        lines.append(f"{name + ' ' + str(row['tokens']):<14}{row['treadle']:>10.1f}{beside}")
    if "bandwidth_share" in report:
        lines.append(
            f"Decode reads its weights at {report['bandwidth_share']:.0%} of the measured memory bandwidth, "
            f"{report['memory_bandwidth'] / 1e9:.1f} GB/s."
        )
    return "\n".join(lines)
