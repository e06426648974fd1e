"""The table and plot of docs/performance.md: each workload beside its peer, in turns, with equal threads."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import torch

from benchmarks.transformers_peer import TransformersPeer
from treadle import LLM
from treadle.bench.llama_cpp import GGUF_TYPES, LlamaCpp
from treadle.bench.speed import Bandwidth, Workloads, in_turns
from treadle.runtime import progress
from treadle_common import atomic, command
from treadle_common.flags import flag

_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
Quant = Literal["int8", "int4", "none"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Prints a Markdown table. The first model is also measured at a context of 4,096 tokens."""

    peer: Path = flag("A build of llama.cpp, with <model's name>-Q8_0.gguf and -Q4_0.gguf beside it.")
    model: tuple[str, ...] = flag("A hub name. Default: both SmolLM2 models and Granite.", default=())
    quant: tuple[Quant, ...] = flag("The formats. Default: all.", default=())
    decode_only: bool = flag("Only the decode of one request, from an empty context.", default=False)
    rounds: int = flag("How often each runs; the median counts.", default=3, minimum=1)
    plot: Path | None = flag("Where to draw the ratios, as SVG.", default=None)


@dataclass(frozen=True)
class Row:
    model: str
    work: str
    ours: float
    theirs: float
    share: float | None
    """Of the memory bandwidth, for the decode of one request."""


def main(argv: list[str]) -> None:
    options = command.parse(Options, argv, "speed_table --peer PATH [flags]")
    print("| Model | Work | Treadle | Peer | Ratio | Share of bandwidth |\n|---|---|--:|--:|--:|--:|")
    rows, models = [], options.model or _MODELS
    for model, quant in itertools.product(models, options.quant or get_args(Quant)):
        for row in _measure(model, quant, options, is_first=model == models[0]):
            share = "" if row.share is None else f"{row.share:.0%}"
            speeds = f"{row.ours:.1f} | {row.theirs:.1f} | {row.ours / row.theirs:.2f}x"
            print(f"| {row.model} | {row.work} | {speeds} | {share} |", flush=True)
            rows.append(row)
    if options.plot:
        draw(rows, options.plot)


def _measure(model: str, quant: Quant, options: Options, is_first: bool) -> Iterator[Row]:
    llm, name = LLM(model, quant=quant), model.rpartition("/")[2]
    ours, placement = Workloads(llm._runtime), llm._runtime.placement

    def row(work: str, own: Callable[[], float], peer: Callable[[], Sequence[float]], step_bytes: float = 0) -> Row:
        own()  # The warm-up.
        if bandwidth := Bandwidth(placement.threads) if step_bytes else None:
            own = functools.partial(bandwidth.around, own)
        with progress.bar(f"{name}, {work}", options.rounds, "round") as bar:
            speed, theirs = in_turns(options.rounds, lambda: [own()], peer, on_round=bar.update)
        return Row(name, work, speed, theirs, bandwidth.share(step_bytes) if bandwidth else None)

    if quant == "none":
        torch.set_num_threads(placement.threads)
        decode = TransformersPeer(llm._runtime.source.folder, torch.device("cpu"), torch.bfloat16).decoder(1, 128)
        yield row("bf16 decode", lambda: ours.decode(128), lambda: [decode()], ours.step_bytes(128))
        return
    peer = LlamaCpp.find(options.peer, options.peer / f"{name}-{GGUF_TYPES[quant]}.gguf")
    if not options.decode_only:
        yield row(f"{quant} prefill", lambda: ours.prefill(512), lambda: peer.prefill(placement.threads, 512))
    decodes = {"": (128, 1, 0)}
    if quant == "int8" and not options.decode_only:
        decodes[", 16 requests"] = (64, 16, 32)
        if is_first:
            decodes[", context 4,096"] = (128, 1, 4096)
    for detail, sizes in decodes.items():
        own, theirs = functools.partial(ours.decode, *sizes), functools.partial(peer.decode, placement.threads, *sizes)
        yield row(f"{quant} decode{detail}", own, theirs, ours.step_bytes(*sizes) if not detail else 0)


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    works, models = (list(dict.fromkeys(getattr(row, key) for row in rows)) for key in ("work", "model"))
    figure, height = Figure(figsize=(7.5, 4.2), layout="constrained"), 0.8 / len(models)
    axes = figure.subplots()
    for index, model in enumerate(models):
        own = [row for row in rows if row.model == model]
        places = [works.index(row.work) + (index + 0.5) * height - 0.4 for row in own]
        bars = axes.barh(places, [row.ours / row.theirs for row in own], height, label=model)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(works)), works)
    axes.set_xlabel("Treadle's speed over llama.cpp's (for bf16, over transformers')")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(models), fontsize=8, frameon=False)
    with atomic.replacing(path) as draft, rc_context({"svg.fonttype": "none"}):
        figure.savefig(draft, format="svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    command.run("speed_table", main)
