"""What two ranks of one machine make of two cores: tensor-parallel decode, and context-parallel prefill."""

import functools
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import treadle_launcher
from treadle import LLM, Sampling
from treadle.distributed.membership import find_membership
from treadle.runtime import progress
from treadle_common import command
from treadle_common.flags import flag

_TENSOR_PARALLEL = ("attn_tp_size", "dense_tp_size", "lmhead_tp_size")
_DECODE_PROMPT = 32
_CACHE_BYTES = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Options:
    """Two ranks of one thread each, against one rank. They take turns, so that both meet the same drift."""

    model: str = flag("A hub name or a folder.", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    only: Literal["decode", "prefill"] | None = flag("Measure one of the two.", default=None)
    new_tokens: int = flag("In each turn of decode.", default=64, minimum=2)
    prompt_tokens: int = flag("In each turn of prefill.", default=4096, minimum=1)
    decode_rounds: int = flag("The round with the median ratio counts.", default=15, minimum=1)
    prefill_rounds: int = flag("The same for prefill.", default=3, minimum=1)


def measure(argv: list[str]) -> int:
    options = command.parse(Options, argv, "ranks [flags]")
    if (membership := find_membership()) is None:
        return _start_ranks(argv)
    is_first, prompts = not membership.rank, random.Random(0)

    def load(threads: int, *sizes: str) -> LLM:
        plan = [f"parallel_config.{size}=2" for size in sizes]
        return LLM(options.model, threads=threads, kv_cache_bytes=_CACHE_BYTES, set=plan)

    def compare(
        name: str, speed: Callable[[LLM, list[int]], float], length: int, rounds: int, threads: int, *sizes: str
    ) -> None:
        """While the first rank runs alone, the second sleeps in its next call."""
        alone, together, pairs = load(threads) if is_first else None, load(1, "world_size", *sizes), []
        with progress.bar(name, rounds + 1, "round", is_first) as bar:
            for count in [_DECODE_PROMPT] + [length] * rounds:  # The first warms up.
                prompt = prompts.choices(range(100, 250), k=count)  # A new one, of which no cache has a page.
                pairs.append((speed(together, prompt), speed(alone, prompt) if alone else 1.0))
                bar.update()
        ratios = [two / one for two, one in pairs[1:]]
        two, one = pairs[1 + ratios.index(statistics.median_low(ratios))]
        if is_first:
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"| {name} | {threads} | {one:.1f} | {two:.1f} | {two / one:.2f}x | {spread} |", flush=True)

    if is_first:
        print("| Work | Threads of one rank | Its tokens/s | Two ranks of one thread | Ratio | Range |")
        print("|---|--:|--:|--:|--:|--:|", flush=True)
    if options.only != "prefill":
        decode = functools.partial(_decode_speed, tokens=options.new_tokens)
        compare("Decode, tensor-parallel", decode, _DECODE_PROMPT, options.decode_rounds, 2, *_TENSOR_PARALLEL)
    if options.only != "decode":
        name = f"Prefill of {options.prompt_tokens:,} tokens, `cp_size` 2"
        compare(name, _prefill_speed, options.prompt_tokens, options.prefill_rounds, 1, "cp_size")
    return 0


def _decode_speed(llm: LLM, prompt: list[int], tokens: int) -> float:
    """From the first token to the last."""
    times = [time.perf_counter() for _ in llm.stream([prompt], Sampling(max_new_tokens=tokens, ignore_eos=True))]
    return (len(times) - 1) / (times[-1] - times[0])


def _prefill_speed(llm: LLM, prompt: list[int]) -> float:
    start = time.perf_counter()
    llm.generate([prompt], Sampling(max_new_tokens=1))
    return len(prompt) / (time.perf_counter() - start)


def _start_ranks(argv: list[str]) -> int:
    options = treadle_launcher.Options(accelerator="cpu", devices="2", python=sys.executable, prefix="others")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    outcome = treadle_launcher.launch(treadle_launcher.make_plan([__file__, *argv], options, environment=environment))
    if outcome.report:
        print(outcome.report, file=sys.stderr)
    return outcome.exit_code


if __name__ == "__main__":
    command.run("ranks", measure)
