"""The whole run on a GPU: the tests that need one, and rates beside transformers. See docs/cuda.md."""

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import psutil
import torch

from benchmarks.gpu import jobs, rates, testing, tuning
from benchmarks.gpu.jobs import Job
from benchmarks.gpu.report import LARGE, SMALL, Report
from treadle.backends.cuda import tiles
from treadle.weights.formats import SCHEMES
from treadle_common import atomic, command, host
from treadle_common.errors import UserError
from treadle_common.flags import flag

_SHAPES = testing.ROOT / "npu/benchmarks/shapes"
_OTHER_FAMILIES = "Qwen3.5-0.8B", "Gemma-3-1B"
_SECONDS_TO_END = 10


@dataclass(frozen=True, kw_only=True)
class Options:
    """Runs the GPU tests, and times models with random weights. It goes on past a failure, and reports as it goes."""

    out: Path = flag("The folder for the report.", default=Path("gpu_report"))
    seconds: int = flag("When to have ended, whatever is left.", default=480, minimum=_SECONDS_TO_END + 1)
    only: tuple[Literal["tests", "speed", "peer", "tiles"], ...] = flag(
        "The parts. Default: all but tiles.", default=()
    )
    model: tuple[Path, ...] = flag("A folder with a config.json. Default: four in benchmarks/shapes.", default=())
    batch_size: tuple[int, ...] = flag("Sequences that decode together. Default: 1 and 64.", default=())
    new_tokens: int = flag("The length of the decode.", default=128, minimum=1)
    prompt_tokens: int = flag("The length of the prefill.", default=2048, minimum=1)
    rounds: int = flag("How often each runs; the median counts.", default=3, minimum=1)
    device: Literal["cuda", "cpu"] = flag("The CPU has only speed and peer.", default="cuda")


def main(argv: list[str]) -> int:
    options = command.parse(Options, argv, "gpu_run [flags]")
    if options.device == "cuda" and not torch.cuda.device_count():
        raise UserError("this run needs an NVIDIA GPU and a CUDA build of torch, and torch sees no GPU")
    if options.device == "cpu" and not (options.only and {"speed", "peer"}.issuperset(options.only)):
        raise UserError("--device cpu needs --only speed or --only peer")
    (out := options.out.absolute()).mkdir(parents=True, exist_ok=True)
    (log := out / "output.log").write_text("")
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    os.environ.update(PYTHONPATH=paths, PYTHONUNBUFFERED="1", TREADLE_REQUIRE_HARDWARE="1")
    if options.device == "cuda":
        os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="4")
    seconds, report = options.seconds - _SECONDS_TO_END - (time.time() - psutil.Process().create_time()), Report()
    with (
        (out / "records.jsonl").open("w", encoding="utf-8") as lines,
        contextlib.closing(jobs.run(list(_jobs(options)), seconds, log)) as records,
    ):
        for record in records:
            print(json.dumps(record), file=lines, flush=True)
            report.add(record)
            with atomic.replacing(out / "report.md") as path:
                path.write_text(report.whole(), encoding="utf-8")
            if record["kind"] in ("state", "rate") or record.get("outcome") == "failed":
                words = (record.get(key) for key in ("job", "state", "work", "name", "outcome"))
                print(f"{record['at']:5.0f} s", *filter(None, words), file=sys.stderr)
    if (table := report.tiles()).measured:
        (out / "tiles.json").write_text(table.as_json(), encoding="utf-8")
        print(f"To use the fastest tiles, set {tiles.VARIABLE}={out / 'tiles.json'}\n")
    print(f"{report.summary()}\nThe whole report is {out / 'report.md'}")
    return 0 if report.is_clean else 1


def _jobs(options: Options) -> Iterator[Job]:
    """What starts at once fits a card of 80 GB. The less a job matters, the nicer it is."""
    parts, cores = options.only or ("tests", "speed", "peer"), host.allowed_cpus()
    sizes = rates.Sizes(
        device=options.device,
        batch_sizes=options.batch_size or (1, 64),
        new_tokens=options.new_tokens,
        prompt_tokens=options.prompt_tokens,
        rounds=options.rounds,
    )
    models = [folder.absolute() for folder in options.model] or [_SHAPES / SMALL, _SHAPES / LARGE]
    if options.device == "cuda":
        yield Job("card", rates.describe_card)
    if "speed" in parts:
        for folder in models:
            yield Job(f"{folder.name} none", partial(rates.time_treadle, folder, "none", sizes))
        yield Job(f"{models[-1].name} int4", partial(rates.time_treadle, models[-1], "int4", sizes))
        for name in () if options.model else _OTHER_FAMILIES:
            work = partial(rates.time_treadle, _SHAPES / name, "none", sizes)
            yield Job(f"{name} none", work, after=[f"{LARGE} none"], niceness=10)
    if "peer" in parts:
        for folder in models:
            yield Job(f"{folder.name} transformers", partial(rates.time_transformers, folder, sizes))
    if "tiles" in parts:
        yield Job("tiles of attention", partial(tuning.tune_attention, models))
        for quant, rows in itertools.product(SCHEMES, tiles.ROW_CLASSES):
            yield Job(f"tiles of {quant}, {rows} rows", partial(tuning.tune_products, models, quant, rows))
    if "tests" in parts:
        shares = min(max(cores * 3 // 4, 1), 12)
        for share in range(shares):
            yield Job(f"tests {share}", partial(testing.run_tests, share, shares, 0), niceness=5)


if __name__ == "__main__":
    command.run("gpu_run", main)
