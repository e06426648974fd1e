"""`treadle bench`"""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from treadle.bench.llama_cpp import GGUF_TYPES, LlamaCpp
from treadle.cli import bench_url
from treadle.cli.loading import load
from treadle.config.options import Options
from treadle.runtime import progress
from treadle.runtime.settings import resolve
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag

if TYPE_CHECKING:
    from treadle.runtime.runtime import Runtime

_PEERS = {"llama_cpp": ("llama.cpp", "ratio"), "openvino": ("OpenVINO", "openvino_ratio")}
"""By its key in a report, each peer's name and the key of Treadle's speed over its own."""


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
    openvino: bool = flag("OpenVINO GenAI runs in turn too, on the same GGUF file.", default=False)
    json: bool = flag("Print one JSON object.", default=False)
    model: Options


def run(argv: list[str]) -> None:
    if bench_url.is_meant(argv):
        bench_url.run(argv)
        return
    flags = command.parse(Flags, argv, "treadle bench --model NAME_OR_FOLDER [--peer PATH] [flags]")
    if flags.peer_model and not (flags.peer or flags.openvino):
        raise UserError("--peer-model needs --peer, the folder of llama.cpp, or --openvino")
    if flags.openvino and not (flags.peer or flags.peer_model or str(flags.model.model).lower().endswith(".gguf")):
        raise UserError("--openvino needs a GGUF file; name it with --peer-model")
    report = _measure(flags)
    print(json.dumps(report) if flags.json else _table(report))


def _peers(flags: Flags, runtime: "Runtime") -> dict[str, Any]:
    """By their keys in the report."""
    from treadle.bench.openvino import OpenVino
    from treadle.runtime.placement import threads_for

    name, kind = os.path.basename(os.path.abspath(runtime.source.name)), runtime.placement.precision.name
    own = Path(runtime.source.name) if name.lower().endswith(".gguf") else None
    gguf = flags.peer_model or own or (flags.peer or Path()) / f"{name}-{GGUF_TYPES.get(kind, 'f16')}.gguf"
    threads = threads_for(runtime.placement.threads * runtime.settings.plan.world_size)
    peers: dict[str, Any] = {"llama_cpp": LlamaCpp.find(flags.peer, gguf, threads)} if flags.peer else {}
    return peers | ({"openvino": OpenVino(gguf, threads, runtime.prompts.vocabulary)} if flags.openvino else {})


def _measure(flags: Flags) -> dict[str, Any]:
    runtime = load(resolve(flags.model, uses=(), picks_adapters=False))

    from treadle.bench import speed  # Imports torch, which --help should not wait for.

    placement, plan, name = runtime.placement, runtime.settings.plan, runtime.source.name
    ours, peers = speed.Workloads(runtime), _peers(flags, runtime)
    sizes = {"prefill": (flags.prompt_tokens,), "decode": (flags.new_tokens, flags.batch_size, flags.context)}
    sizes = {work: each for work, each in sizes.items() if flags.only in (None, work)}
    if max(each[0] + sum(each[2:]) for each in sizes.values()) >= runtime.prompts.context:
        raise UserError(
            f"--prompt-tokens, and --new-tokens with --context, must be under the context of {runtime.prompts.context}"
        )
    if flags.batch_size > placement.limits.sequences * plan.replicas:
        raise UserError(f"--batch-size {flags.batch_size} needs as large a --max-batch-size")
    tokens, requests = flags.context + flags.new_tokens, -(-flags.batch_size // plan.replicas)
    needed = {state: requests * state.blocks_for(tokens, placement.limits.tokens) for state in placement.block_bytes}
    if "decode" in sizes and any(count > placement.limits.blocks[state] for state, count in needed.items()):
        enough = len(needed) * max(count * placement.block_bytes[state] for state, count in needed.items())
        raise UserError(f"the batch would run in waves; set --kv-cache-bytes to {enough} or more")
    report: dict[str, Any] = {"model": name, "threads": placement.threads, "active_bytes": placement.active_bytes}
    rates: dict[str, speed.PeakRate] = {}
    with progress.bar("Measuring", flags.rounds * len(sizes), "run") as bar:
        for work, each in sizes.items():
            own = functools.partial(getattr(ours, work), *each)
            own()  # The warm-up.
            if placement.device.type == "cpu" and (work == "decode" or placement.precision.quant != "none"):
                rates[work] = speed.PeakRate(placement.threads, "bytes" if work == "decode" else "products")
                own = functools.partial(rates[work].around, own)
            theirs = [functools.partial(getattr(peer, work), *each) for peer in peers.values()]
            speeds = speed.in_turns(flags.rounds, lambda run=own: [run()], *theirs, on_round=bar.update)  # type: ignore[misc]
            report[work] = dict(zip(("tokens", "batch_size", "context"), each, strict=False)) | {"treadle": speeds[0]}
            for peer, rate in zip(peers, speeds[1:], strict=True):
                report[work] |= {peer: rate, _PEERS[peer][1]: speeds[0] / rate}
    if products := rates.get("prefill"):
        report["int8_rate"] = products.median()
        report["int8_share"] = products.share(ours.prefill_products(flags.prompt_tokens) / plan.world_size)
    if bandwidth := rates.get("decode"):
        report["memory_bandwidth"] = bandwidth.median()
        undrafted = 1 - runtime.engine.accepted / ((1 + flags.rounds) * flags.batch_size * flags.new_tokens)
        report["bandwidth_share"] = bandwidth.share(ours.step_bytes(*sizes["decode"]) * undrafted / flags.batch_size)
    return report


def _table(report: dict[str, Any]) -> str:
    rows = {name: report[name] for name in ("prefill", "decode") if name in report}
    peers = {key: names for key, names in _PEERS.items() if any(key in row for row in rows.values())}
    lines = [f"{'tokens/s':<14}{'Treadle':>10}" + "".join(f"{title:>12}{'ratio':>9}" for title, _ in peers.values())]
    for name, row in rows.items():
        beside = "".join(f"{row[key]:>12.1f}{row[ratio]:>8.2f}x" for key, (_, ratio) in peers.items())
        lines.append(f"{name + ' ' + str(row['tokens']):<14}{row['treadle']:>10.1f}{beside}")
    if "int8_share" in report:
        lines.append(
            f"Prefill multiplies at {report['int8_share']:.0%} of the measured int8 rate, "
            f"{report['int8_rate'] / 1e9:.0f} G multiply-adds a second."
        )
    if "bandwidth_share" in report:
        lines.append(
            f"Decode reads a token's weights and the cache at {report['bandwidth_share']:.0%} of the "
            f"measured memory bandwidth, {report['memory_bandwidth'] / 1e9:.1f} GB/s."
        )
    return "\n".join(lines)
