"""Latency against throughput, with a point for each number of clients."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from treadle.bench.load import PERCENTILES, Result
from treadle_common import atomic


def write_plot(results: Sequence[Result], title: str, path: Path) -> None:
    results = sorted(results, key=lambda result: result.clients)
    throughputs = [result.tokens_per_second for result in results]
    panels = {
        "Time to the first token (ms)": [result.first_token_ms for result in results],
        "Time between tokens (ms)": [result.inter_token_ms for result in results],
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{title}; each point is labelled with its number of clients", parse_math=False)
    for place, (label, latencies) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), place)
        for rank in (f"p{rank}" for rank in PERCENTILES):
            axes.plot(throughputs, [each.get(rank, math.nan) for each in latencies], marker="o", label=rank)
        for result, each in zip(results, latencies, strict=True):
            point = (result.tokens_per_second, each.get("p50", math.nan))
            axes.annotate(str(result.clients), point, xytext=(5, -11), textcoords="offset points")
        axes.set(xlabel="Throughput (new tokens/s)", ylabel=label, xlim=(0, 1.1 * max(throughputs)), ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    with atomic.replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=150)
