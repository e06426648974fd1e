"""What a decode step costs outside its kernels, and how time and memory grow with ten times the work."""

import functools
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from treadle import LLM, Sampling
from treadle.backends.cpu.library import Kernels, Program
from treadle.bench.speed import Workloads, in_turns
from treadle_common import command
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Options:
    """Prints two Markdown tables, for int8."""

    model: str = flag("A hub name or a folder.", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    rounds: int = flag("How often each decode runs; the median counts.", default=9, minimum=1)


@dataclass(frozen=True)
class _Job:
    prompts: list[list[int]]
    new_tokens: int
    after_prefill: bool = False


def main(argv: list[str]) -> None:
    options = command.parse(Options, argv, "overheads [flags]")
    _outside_kernels(options)
    print("\n| Work | Size | Seconds | New memory, MB | Ten times: seconds | New memory, MB |\n|---|" + "--:|" * 5)
    jobs: tuple[tuple[str, int, Callable[[int], _Job]], ...] = (
        ("Tokens in one prompt", 400, lambda n: _Job([[7] * n], 1)),
        ("Tokens of context, decoding 64 more", 400, lambda n: _Job([[7] * n], 64, after_prefill=True)),
        ("Requests decoding 32 tokens together", 6, lambda n: _Job([[index] for index in range(n)], 32)),
        ("Requests of 2 tokens, queued", 100, lambda n: _Job([[index] for index in range(n)], 2)),
    )
    for name, size, job in jobs:
        runs = [[*_cost(options.model, job(size)), *_cost(options.model, job(10 * size))] for _ in range(3)]
        figures = "{:.2f} | {:.0f} | {:.2f} | {:.0f}".format(*map(statistics.median, zip(*runs, strict=True)))
        print(f"| {name} | {size} | {figures} |", flush=True)


def _outside_kernels(options: Options) -> None:
    replay, in_kernels = Kernels.replay, [0.0]

    def timed(kernels: Kernels, program: Program) -> int:
        start = time.perf_counter()
        barriers = replay(kernels, program)
        in_kernels[0] += time.perf_counter() - start
        return barriers

    Kernels.replay = timed  # type: ignore[method-assign, assignment]
    ours = Workloads(LLM(options.model)._runtime)

    def outside(**sampling: float) -> list[float]:
        """As a share of the whole, which the machine's drift leaves alone."""
        in_kernels[0] = 0
        seconds = 64 / ours.decode(64, 1, 0, **sampling)
        return [1 - in_kernels[0] / seconds]

    sampled = functools.partial(outside, temperature=0.8, top_k=40, top_p=0.95)
    greedy, sampling = in_turns(options.rounds, outside, sampled, on_round=lambda: None)
    print("| Decode of one request | Outside kernels | Speed |\n|---|--:|--:|")
    print(f"| Greedy | {greedy:.1%} | |")
    print(f"| Temperature 0.8, top-k 40, top-p 0.95 | {sampling:.1%} | {(1 - sampling) / (1 - greedy):.1%} of greedy |")


def _cost(model: str, job: _Job) -> tuple[float, float]:
    """Seconds and new megabytes, on a model of its own."""
    llm = LLM(model)
    gc.collect()  # Or the last model might be freed meanwhile.
    memory = psutil.Process().memory_info().rss
    if job.after_prefill:
        llm.generate(job.prompts, Sampling(max_new_tokens=1))
    start = time.perf_counter()
    llm.generate(job.prompts, Sampling(max_new_tokens=job.new_tokens, ignore_eos=True))
    return time.perf_counter() - start, (psutil.Process().memory_info().rss - memory) / 1e6


if __name__ == "__main__":
    command.run("overheads", main)
