"""The first peer: llama.cpp's own benchmarks. Each runs with flash attention off and on, since either may be faster."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from treadle_common.errors import UserError

GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
"""What each format stands against. Unquantised weights stand against f16."""


@dataclass(frozen=True)
class LlamaCpp:
    program: Path
    gguf: Path
    threads: int

    @classmethod
    def find(cls, folder: Path, gguf: Path, threads: int) -> "LlamaCpp":
        candidates = [folder / place / "llama-bench" for place in ("build/bin", "bin", ".")]
        program = next((path for path in candidates if os.access(path, os.X_OK)), None)
        if program is None:
            raise UserError(f"there is no llama-bench in {folder}, its bin or its build/bin; build llama.cpp there")
        if not gguf.is_file():
            raise UserError(f"there is no {gguf}; name this model's GGUF file with --peer-model")
        return cls(program.absolute(), gguf.absolute(), threads)

    def prefill(self, tokens: int) -> list[float]:
        return self._bench("-p", tokens, "-n", 0)

    def decode(self, tokens: int, batch_size: int = 1, context: int = 0) -> list[float]:
        if batch_size == 1:
            return self._bench("-p", 0, "-n", tokens, "-d", context)
        program = self.program.with_name("llama-batched-bench")
        if not os.access(program, os.X_OK):
            raise UserError(f"--batch-size needs {program}; build that target of llama.cpp")
        sizes = ["-npp", context or 1, "-ntg", tokens, "-npl", batch_size, "-c", batch_size * (context + tokens + 1)]
        runs = ([program, *sizes, "-fa", flash, "--output-format", "jsonl"] for flash in ("off", "on"))
        return [speed for run in runs for speed in self._run(run, "speed_tg")]

    def _bench(self, *sizes: object) -> list[float]:
        return self._run([self.program, *sizes, "-r", 1, "-fa", "0,1", "-o", "jsonl"], "avg_ts")

    def _run(self, words: list[object], key: str) -> list[float]:
        """Tokens a second on the CPU, after the program's own warm-up."""
        command = [str(words[0]), "-t", str(self.threads), *map(str, words[1:]), "-m", str(self.gguf), "-ngl", "0"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        speeds = [float(speed) for speed in re.findall(rf'"{key}": *([\d.]+)', result.stdout)]
        if result.returncode or not speeds:
            reason = result.stderr.strip().rpartition("\n")[2] or "it printed no speed"
            raise UserError(f"{command[0]} failed on {self.gguf}: {reason}")
        return speeds
