"""What share of the offline engine's throughput is left behind HTTP. The two take turns on the same prompts."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from treadle import LLM, Sampling
from treadle.bench.load import Target, random_prompts
from treadle.runtime import progress
from treadle_common import command
from treadle_common.errors import TreadleError
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Options:
    """Compares `treadle serve` under streaming clients with `LLM.generate` at as many sequences in a step."""

    model: str = flag("A hub name or a folder.", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    threads: int | None = flag("The kernels' threads. Default: the CPUs allowed.", default=None, minimum=1)
    clients: int = flag("How many clients send at once.", default=16, minimum=1)
    requests: int = flag("How many requests make a run.", default=32, minimum=1)
    prompt_tokens: int = flag("The length of a prompt.", default=32, minimum=1)
    new_tokens: int = flag("The length of an answer.", default=128, minimum=2)
    rounds: int = flag("How often each runs; the median ratio counts.", default=5, minimum=1)


@contextlib.contextmanager
def serving(options: Options) -> Iterator[Target]:
    argv = [sys.executable, "-m", "treadle.cli.main", "serve", "--port=0", f"--model={options.model}"]
    argv += [f"--max-batch-size={options.clients}", *([f"--threads={options.threads}"] if options.threads else [])]
    key = os.urandom(16).hex()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TREADLE_API_KEY": key}
    with subprocess.Popen(argv, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                sys.stderr.write(line)
                if ready := re.search(r"serving .* at (\S+)", line):
                    break
            else:
                raise TreadleError("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            yield Target(ready[1], key, timeout=600)
        finally:
            process.terminate()


def measure(argv: list[str]) -> None:
    options = command.parse(Options, argv, "server_share [flags]")
    llm = LLM(options.model, threads=options.threads, max_batch_size=options.clients)

    def offline(prompts: list[str], new_tokens: int) -> float:
        start = time.perf_counter()
        outputs = llm.generate(prompts, Sampling(max_new_tokens=new_tokens, ignore_eos=True))
        return sum(len(output.token_ids) for output in outputs) / (time.perf_counter() - start)

    def served(prompts: list[str], new_tokens: int) -> float:
        result = target.run(options.model, prompts, new_tokens, options.clients, lambda: None)
        if result.failed:
            raise TreadleError(f"a request failed: {result.first_error}")
        return result.tokens_per_second

    speeds = []
    with serving(options) as target, progress.bar("Measuring", options.rounds, "round") as bar:
        for run in (offline, served):
            run(random_prompts(options.clients, options.prompt_tokens), 2)  # The warm-up.
        for turn in range(options.rounds):
            prompts = random_prompts(options.requests, options.prompt_tokens)
            order = (offline, served) if turn % 2 else (served, offline)
            speed = {run: run(prompts, options.new_tokens) for run in order}
            speeds.append((speed[offline], speed[served]))
            bar.update()
    ratios = [behind_http / alone for alone, behind_http in speeds]
    alone, behind_http = map(statistics.median, zip(*speeds, strict=True))
    print("| Clients | Prompt + new tokens | Offline, tokens/s | Served, tokens/s | Share | Range |")
    print("|--:|--:|--:|--:|--:|--:|")
    print(
        f"| {options.clients} | {options.prompt_tokens} + {options.new_tokens} | {alone:.1f} | {behind_http:.1f} "
        f"| {statistics.median(ratios):.0%} | {min(ratios):.0%} to {max(ratios):.0%} |"
    )


if __name__ == "__main__":
    command.run("server_share", measure)
