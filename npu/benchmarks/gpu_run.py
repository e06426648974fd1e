"""The whole run on a GPU: the tests that need one, then decode beside transformers. See docs/cuda.md."""

import gc
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from benchmarks.transformers_peer import TransformersPeer
from treadle_common import command
from treadle_common.errors import TreadleError, UserError
from treadle_common.flags import flag

_ROOT = Path(__file__).resolve().parents[2]
_SHAPES = [_ROOT / "npu/benchmarks/shapes" / name for name in ("Llama-3.2-1B", "Llama-3.1-8B")]
_BATCH_SIZES = (1, 64)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Runs the GPU tests, then measures bfloat16 decode with random weights, and prints a Markdown table."""

    only: Literal["tests", "speed"] | None = flag("Do just this half.", default=None)
    model: tuple[Path, ...] = flag("A folder with a config.json. Default: the two in benchmarks/shapes.", default=())
    batch_size: tuple[int, ...] = flag("Sequences that decode together. Default: 1 and 64.", default=())
    new_tokens: int = flag("The length of the decode.", default=128, minimum=1)
    rounds: int = flag("How often each runs; the median counts.", default=5, minimum=1)
    device: Literal["cuda", "cpu"] = flag("The CPU has only the speed half.", default="cuda")


def main(argv: list[str]) -> None:
    options = command.parse(Options, argv, "gpu_run [flags]")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise UserError("this run needs an NVIDIA GPU and a CUDA build of torch, and torch sees no GPU")
    if options.device == "cpu" and options.only != "speed":
        raise UserError("--device cpu needs --only speed")
    if options.only != "speed":
        _test()
    if options.only != "tests":
        name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
        print(f"{name}, torch {torch.__version__}, bfloat16, {options.new_tokens} new tokens\n")
        print("| Model | Batch | Treadle, tokens/s | Share of bandwidth | transformers, tokens/s | Ratio |")
        print("|---|--:|--:|--:|--:|--:|", flush=True)
        for folder in options.model or _SHAPES:
            for row in _measure(folder, options):
                print(row, flush=True)


def _python(*arguments: object, cwd: Path | None = None, stdout: Any) -> subprocess.CompletedProcess[str]:
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"PYTHONPATH": paths, "TREADLE_REQUIRE_HARDWARE": "1"}
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, cwd=cwd, stdout=stdout, text=True)


def _test() -> None:
    # Collecting the other files would need the CPU's kernels, and packages that a GPU machine may lack.
    marked = (path for path in _ROOT.glob("*/tests/**/test_*.py") if "mark.gpu" in path.read_text(encoding="utf-8"))
    marks = "(gpu or multi_gpu)" if torch.cuda.device_count() > 1 else "gpu and not multi_gpu"
    paths = ["npu/tests/backends/conformance", *sorted(marked)]
    if _python("-m", "pytest", "-q", "-m", f"{marks} and not trtllm", *paths, cwd=_ROOT, stdout=sys.stderr).returncode:
        raise TreadleError("the GPU tests failed; to measure all the same, use --only speed")


def _measure(folder: Path, options: Options) -> Iterator[str]:
    # Treadle goes first, because it sizes its cache from the memory that is free.
    reports = {size: _bench(folder, size, options) for size in options.batch_size or _BATCH_SIZES}
    peer = TransformersPeer(folder, torch.device(options.device), torch.bfloat16)
    for size, report in reports.items():
        print(f"transformers {peer.version} on {folder.name}, batch {size}", file=sys.stderr)
        decode = peer.decoder(size, options.new_tokens)
        ours, theirs = report["decode"]["treadle"], statistics.median(decode() for _ in range(options.rounds))
        bandwidth = _nominal_bandwidth() if options.device == "cuda" else report["memory_bandwidth"]
        share = f"{ours / size * report['active_bytes'] / bandwidth:.0%} of {bandwidth / 1e9:,.0f} GB/s"
        beside = f"{theirs:,.1f}{'' if peer.is_compiled else ' (not compiled)'}"
        yield f"| {folder.name} | {size} | {ours:,.1f} | {share} | {beside} | {ours / theirs:.2f}x |"
    del peer, decode
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _bench(folder: Path, batch_size: int, options: Options) -> Any:
    print(f"Treadle on {folder.name}, batch {batch_size}", file=sys.stderr)
    flags = {
        "model": folder.absolute(),
        "set": "model_config.with_ckpt=false",
        "device": options.device,
        "quant": "none",
        "dtype": "bfloat16",
        "batch-size": batch_size,
        "max-batch-size": batch_size,
        "only": "decode",
        "new-tokens": options.new_tokens,
        "max-context": options.new_tokens + 2,
        "rounds": options.rounds,
    }
    words = (f"--{name}={value}" for name, value in flags.items())
    result = _python("-m", "treadle.cli.main", "bench", "--json", *words, stdout=subprocess.PIPE)
    if result.returncode:
        raise TreadleError(f"treadle bench failed on {folder}")
    return json.loads(result.stdout)


def _nominal_bandwidth() -> float:
    """Bytes a second, from the card's memory clock and bus width. Published shares are of this figure too."""
    from triton.testing import get_dram_gbps

    return float(get_dram_gbps(torch.cuda.current_device())) * 1e9


if __name__ == "__main__":
    command.run("gpu_run", main)
