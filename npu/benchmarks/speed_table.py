"""The table and plot of docs/performance.md: each workload beside its peer, in turns, with equal threads."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import torch

from benchmarks.transformers_peer import TransformersPeer
from treadle import LLM
from treadle.bench.llama_cpp import GGUF_TYPES, LlamaCpp
from treadle.bench.openvino import OpenVino
from treadle.bench.speed import PeakRate, Workloads, in_turns
from treadle.runtime import progress
from treadle_common import atomic, command
from treadle_common.errors import UserError
from treadle_common.flags import flag

_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
_PEERS = ("llama.cpp", "OpenVINO", "transformers")
Quant = Literal["int8", "int4", "none"]
Peers = Mapping[str, Callable[[], Sequence[float]]]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Prints a Markdown table. The first model also decodes at a context of 4,096 tokens."""

    peer: Path = flag("A build of llama.cpp, with <model's name>-Q8_0.gguf and -Q4_0.gguf beside it.")
    openvino: bool = flag("Adds OpenVINO GenAI, and beside it a prefill of 4,096 tokens.", default=False)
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
    peers: Mapping[str, float]
    share: float | None
    """Of the int8 rate in prefill, and of the memory bandwidth in the decode of one request."""

    @property
    def ratio(self) -> float:
        return self.ours / max(self.peers.values())

    def markdown(self) -> str:
        peers = [f"{self.peers[name]:,.0f}" if name in self.peers else "" for name in _PEERS]
        share = "" if self.share is None else f"{self.share:.0%}"
        return f"| {' | '.join([self.model, self.work, f'{self.ours:,.0f}', *peers, f'{self.ratio:.2f}x', share])} |"


def main(argv: list[str]) -> None:
    options = command.parse(Options, argv, "speed_table --peer PATH [flags]")
    print(f"| Model | Work | Treadle | {' | '.join(_PEERS)} | Over the best | Share of the limit |")
    print("|---|---|" + "--:|" * 6)
    rows, models = [], options.model or _MODELS
    for model, quant in itertools.product(models, options.quant or get_args(Quant)):
        for row in _measure(model, quant, options, is_first=model == models[0]):
            print(row.markdown(), flush=True)
            rows.append(row)
    if options.plot:
        draw(rows, options.plot)


def _measure(model: str, quant: Quant, options: Options, is_first: bool) -> Iterator[Row]:
    llm, name = LLM(model, quant=quant), model.rpartition("/")[2]
    ours, threads = Workloads(llm._runtime), llm._runtime.placement.threads

    def row(work: str, own: Callable[[], float], peers: Peers, amount: float = 0) -> Row:
        """`amount` is what a token takes of the rate that limits this work."""
        own()  # The warm-up.
        if rate := PeakRate(threads, "products" if "prefill" in work else "bytes") if amount else None:
            own = functools.partial(rate.around, own)
        with progress.bar(f"{name}, {work}", options.rounds, "round") as bar:
            speed, *theirs = in_turns(options.rounds, lambda: [own()], *peers.values(), on_round=bar.update)
        return Row(name, work, speed, dict(zip(peers, theirs, strict=True)), rate.share(amount) if rate else None)

    if quant == "none":
        torch.set_num_threads(threads)
        decode = TransformersPeer(llm._runtime.source.folder, torch.device("cpu"), torch.bfloat16).decoder(1, 128)
        yield row("bf16 decode", lambda: ours.decode(128), {"transformers": lambda: [decode()]}, ours.step_bytes(128))
        return
    gguf = options.peer / f"{name}-{GGUF_TYPES[quant]}.gguf"
    peers: dict[str, LlamaCpp | OpenVino] = {"llama.cpp": LlamaCpp.find(options.peer, gguf, threads)}
    if options.openvino:
        try:
            peers["OpenVINO"] = OpenVino(gguf, threads, llm._runtime.prompts.vocabulary)
        except UserError as error:
            print(error, file=sys.stderr)
    prefills = {512: [*peers]} | ({4096: ["OpenVINO"]} if "OpenVINO" in peers else {})
    for tokens, names in {} if options.decode_only else prefills.items():
        runs = {name: functools.partial(peers[name].prefill, tokens) for name in names}
        own = functools.partial(ours.prefill, tokens)
        yield row(f"{quant} prefill of {tokens:,}", own, runs, ours.prefill_products(tokens))
    decodes = {"": (128, 1, 0)} | ({} if options.decode_only else {", 16 requests": (32, 16, 8)})
    if quant == "int8" and is_first and not options.decode_only:
        decodes[", context 4,096"] = (128, 1, 4096)
    for detail, sizes in decodes.items():
        runs = {name: functools.partial(peer.decode, *sizes) for name, peer in peers.items()}
        amount = ours.step_bytes(*sizes) if sizes[1] == 1 else 0
        yield row(f"{quant} decode{detail}", functools.partial(ours.decode, *sizes), runs, amount)


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    works, models = (list(dict.fromkeys(getattr(row, key) for row in rows)) for key in ("work", "model"))
    figure, height = Figure(figsize=(7.5, 5), layout="constrained"), 0.8 / len(models)
    axes = figure.subplots()
    for index, model in enumerate(models):
        own = [row for row in rows if row.model == model]
        places = [works.index(row.work) + (index + 0.5) * height - 0.4 for row in own]
        bars = axes.barh(places, [row.ratio for row in own], height, label=model)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(works)), works)
    axes.set_xlabel("Treadle's speed over the best peer's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(models), fontsize=8, frameon=False)
    with atomic.replacing(path) as draft, rc_context({"svg.fonttype": "none"}):
        figure.savefig(draft, format="svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    command.run("speed_table", main)
