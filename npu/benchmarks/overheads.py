"""What a decode step costs outside its kernels, and how time and memory grow with ten times the work."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from treadle import LLM, Sampling
from treadle.backends.cpu.library import Kernels, Program
from treadle.measure.speed import Workloads, in_turns
from treadle_common import command
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Options:
    """Prints two Markdown tables, for int8."""

    model: str = flag("A hub name or a folder.", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    rounds: int = flag("How often each decode runs; the median counts.", default=9, minimum=1)


def main(argv: list[str]) -> None:
    options = command.parse(Options, argv, "overheads [flags]")
    _outside_kernels(options)
    print("\n| Work | Size | Seconds | New memory, MB |\n|---|--:|--:|--:|")
    jobs: tuple[tuple[str, int, Callable[[int], tuple[list[list[int]], int]]], ...] = (
        ("Tokens in one prompt", 400, lambda n: ([[7] * n], 1)),
        ("Requests decoding 32 tokens together", 6, lambda n: ([[index] for index in range(n)], 32)),
        ("Requests of 2 tokens, queued", 100, lambda n: ([[index] for index in range(n)], 2)),
    )
    for name, size, job in jobs:
        for count in (size, 10 * size):
            print(f"| {name} | {count:,} | {_cost(LLM(options.model), *job(count))} |", flush=True)


def _outside_kernels(options: Options) -> None:
    replay, in_kernels = Kernels.replay, [0.0]

    def timed(kernels: Kernels, program: Program) -> None:
        start = time.perf_counter()
        replay(kernels, program)
        in_kernels[0] += time.perf_counter() - start

    Kernels.replay = timed  # type: ignore[method-assign, assignment]
    ours = Workloads(LLM(options.model))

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


def _cost(llm: LLM, prompts: list[list[int]], new_tokens: int) -> str:
    memory, start = psutil.Process().memory_info().rss, time.perf_counter()
    llm.generate(prompts, Sampling(max_new_tokens=new_tokens, ignore_eos=True))
    return f"{time.perf_counter() - start:.2f} | {(psutil.Process().memory_info().rss - memory) / 1e6:.0f}"


if __name__ == "__main__":
    command.run("overheads", main)
