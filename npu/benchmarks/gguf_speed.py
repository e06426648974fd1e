"""Treadle beside llama.cpp on the same GGUF files, and how soon Treadle's first token comes."""

import functools
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from treadle.bench.llama_cpp import LlamaCpp
from treadle.bench.speed import Workloads, in_turns
from treadle.config.options import Options
from treadle.runtime.runtime import Runtime
from treadle.runtime.settings import resolve
from treadle_common import command
from treadle_common.flags import flag

_FIRST_TOKEN = """
import sys, time, torch
start = time.perf_counter()
from treadle import LLM, Sampling
LLM(sys.argv[1], threads=int(sys.argv[2])).generate("Hello", Sampling(max_new_tokens=1))
print(time.perf_counter() - start)
"""


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Prints a Markdown table in tokens a second. The first token is timed in a new process, from `import torch` on."""

    peer: Path = flag("The folder of llama.cpp.")
    gguf: Sequence[str] = flag("A file to measure; give the flag once for each.", metavar="FILE")
    threads: int | None = flag("For both programs. Default: the cores allowed.", default=None, minimum=1)
    prompt_tokens: int = flag("In a prefill.", default=512, minimum=1)
    new_tokens: int = flag("In a decode.", default=64, minimum=1)
    lora: str | None = flag("An adapter for every file, whose cost to decoding is shown too.", default=None)
    rounds: int = flag("How often the programs take turns; the median counts.", default=3, minimum=1)


def main(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "gguf_speed --peer FOLDER --gguf FILE [flags]")
    names = [
        "Prefill",
        "llama.cpp",
        "Ratio",
        "Decode",
        "llama.cpp",
        "Ratio",
        "First token",
        *["LoRA's cost"] * bool(flags.lora),
    ]
    print(f"| File | {' | '.join(names)} |\n|---|" + "--:|" * len(names))
    for file in map(Path, flags.gguf):
        print(f"| {file.stem} | {' | '.join(_measure(file, flags))} |", flush=True)


def _measure(file: Path, flags: Flags) -> list[str]:
    context = max(flags.prompt_tokens, flags.new_tokens) + 1
    runtime = Runtime(resolve(options := Options(model=file, threads=flags.threads, max_context=context)))
    ours, threads, cells = Workloads(runtime), runtime.placement.threads, []
    theirs = LlamaCpp.find(flags.peer, file, threads)
    for own, peer in [
        (functools.partial(ours.prefill, flags.prompt_tokens), functools.partial(theirs.prefill, flags.prompt_tokens)),
        (functools.partial(ours.decode, flags.new_tokens), functools.partial(theirs.decode, flags.new_tokens)),
    ]:
        own()  # llama-bench warms up too.
        speed, peer_speed = in_turns(flags.rounds, functools.partial(_listed, own), peer, on_round=lambda: None)
        cells += [f"{speed:.1f}", f"{peer_speed:.1f}", f"{speed / peer_speed:.2f}"]
    first_token = [sys.executable, "-c", _FIRST_TOKEN, str(file), str(threads)]
    (seconds,) = in_turns(flags.rounds, lambda: [float(subprocess.check_output(first_token))], on_round=lambda: None)
    cells.append(f"{seconds:.2f} s")
    if flags.lora:
        adapted = Workloads(Runtime(resolve(replace(options, lora=[f"own={flags.lora}"]))))
        runs = (
            functools.partial(each.decode, flags.new_tokens, adapter=name)
            for each, name in [(ours, None), (adapted, "own")]
        )
        plain, slowed = in_turns(
            flags.rounds, *(functools.partial(_listed, run) for run in runs), on_round=lambda: None
        )
        cells.append(f"{1 - slowed / plain:.1%}")
    return cells


def _listed(run: Callable[[], float]) -> list[float]:
    return [run()]


if __name__ == "__main__":
    command.run("gguf_speed", main)
