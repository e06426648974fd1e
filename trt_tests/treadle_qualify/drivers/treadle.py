"""Treadle, through its command line."""

import importlib.util
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

from treadle_common.errors import UserError
from treadle_common.text_files import read_text
from treadle_qualify import task
from treadle_qualify.drivers import launch, server
from treadle_qualify.drivers.interface import Measurement
from treadle_qualify.job import Command, Job

_TREADLE = (sys.executable, "-m", "treadle.cli.main")
_SPLIT_MODULES = ("attn", "dense", "moe", "embed", "lmhead")
_WINDOW_TOKENS = 256
# Open MPI 5 joins an unfinished line of one stream to the next output of the other, such as a progress bar to an
# answer. So its ranks append their stdout to a file.
_STDOUT_TO_FILE = (
    "import os, sys; os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND), 1); os.execv(sys.argv[2], sys.argv[2:])"
)

Launcher = Literal["auto", "mpirun", "treadle-run"]


@dataclass(frozen=True)
class Treadle:
    """Converts, builds and runs a hub model or a folder. A checkpoint or an engine skips the steps that made it.

    Attributes:
      tp: the ranks that split each kind of module.
      dp: the replicas, each of `tp` ranks.
      launcher: what starts several ranks; auto is mpirun if there is one.
      settings: more `section.key=value` for `--set`.
      convert: False runs the model straight from its files.
      baseline: the model whose float32 run perplexity and KL divergence are compared with. Default: `model`.
    """

    model: str | os.PathLike[str]
    _: KW_ONLY
    quant: str = "int8"
    dtype: str = "auto"
    device: str = "auto"
    tp: int = 1
    dp: int = 1
    threads: int | None = None
    launcher: Launcher = "auto"
    vocab_file: str | os.PathLike[str] | None = None
    settings: Sequence[str] = ()
    convert: bool = True
    baseline: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if min(self.tp, self.dp) < 1:
            raise UserError(f"tp and dp must be at least 1, not {self.tp} and {self.dp}")
        if self.launcher not in get_args(Launcher):
            raise UserError(f"the launcher must be one of {', '.join(get_args(Launcher))}, not {self.launcher!r}")

    @classmethod
    def float32(cls, model: str | os.PathLike[str], **fields: Any) -> Self:
        """The usual reference: the model as it is in its files, with no quantisation, conversion or build."""
        return cls(model, quant="none", dtype="float32", convert=False, **fields)

    def __str__(self) -> str:
        stored = stored_format(Path(self.model))
        weights = f"a finished {stored}" if stored else f"quant {self.quant}, dtype {self.dtype}"
        return f"Treadle: {self.model}, {weights}" + ("" if stored == "engine" else f", TP {self.tp}, DP {self.dp}")

    def run(self, job: Job) -> Measurement:
        unrelayed = job.folder / "stdout.jsonl"
        launcher = self._launcher(unrelayed)
        source = launch.model_folder(self.model)
        if not (source / "config.json").exists():
            raise UserError(f"{source} has no config.json, so it is not a model's folder")
        baseline = launch.model_folder(self.baseline) if self.baseline else source
        if job.wants_perplexity and stored_format(baseline):
            raise UserError(f"{baseline} is converted, so perplexity needs the model that it came from as a baseline")
        model = self._prepare(job, source)
        model += [f"--threads={self.threads}"] if self.threads else []

        def treadle(count: int, *arguments: str) -> tuple[list[dict[str, Any]], Command]:
            unrelayed.write_text("")
            command = job.call([*launcher, *arguments, "--json", *model])
            lines = [line for line in f"{command.output}\n{read_text(unrelayed)}".split("\n") if line.startswith("{")]
            if len(lines) != count:
                raise command.failure(f"expected {count} lines of JSON, and got {len(lines)}")
            return [json.loads(line) for line in lines], command

        def generate(prompts: Sequence[str], *flags: str) -> tuple[list[dict[str, Any]], Command]:
            file = job.folder / "prompts.jsonl"
            file.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
            return treadle(len(prompts), "generate", f"--prompt-jsonl={file}", *["--chat"] * job.task.chat, *flags)

        sampled = None
        if job.task.sampling_prompt is not None:
            with job.stage("run"):
                (answer,), _ = generate(
                    [job.task.sampling_prompt],
                    f"--max-new-tokens={task.SAMPLING_TOKENS}",
                    f"--temperature={task.SAMPLING_TEMPERATURE}",
                    f"--top-k={task.SAMPLING_TOP_K}",
                    f"--seed={task.SAMPLING_SEED}",
                )
                sampled = answer["text"]
        with job.stage("summarize"):
            answers, command = generate(job.prompts, f"--max-new-tokens={job.task.max_new_tokens}", "--timing")
        quality: dict[str, Any] = {}
        if job.wants_perplexity:
            with job.stage("perplexity"):
                (quality,), _ = treadle(1, "eval", *_text_flags(job), f"--baseline={baseline}")
        likeliest = []
        if job.contexts:
            with server.OpenAIServer(command=[*launcher, "serve", "--port={port}", *model]).connected(job) as send:
                likeliest = server.top_logprobs(job, send)
        return Measurement(
            summaries=[answer["text"] for answer in answers],
            sampled=sampled,
            tokens_per_second=_speed(command),
            perplexity=quality.get("perplexity"),
            baseline_perplexity=quality.get("float32_perplexity"),
            kl_divergence=quality.get("kl_divergence"),
            top_logprobs=likeliest,
        )

    def _prepare(self, job: Job, source: Path) -> list[str]:
        """Converts and builds, and returns the flags that load the result."""
        vocabulary = [Path(self.vocab_file).absolute()] if self.vocab_file else []
        tokenizer = [f"--vocab-file={file}" for file in vocabulary]
        formats = [f"--quant={self.quant}", f"--dtype={self.dtype}"]
        plan = [f"--device={self.device}", *(f"--set={setting}" for setting in (*self._plan(), *self.settings))]
        stored = stored_format(source)
        if stored == "engine":
            return [f"--model={source}", *plan]
        if not self.convert:
            return [f"--model={source}", *tokenizer, *formats, *plan]

        def write(output: Path, *arguments: str) -> None:
            job.call([*_TREADLE, *arguments, f"--output-dir={output}"], mistake_status=UserError.exit_code)

        def convert(output: Path) -> None:
            write(output, "convert", f"--model={source}", *tokenizer, *formats)

        # The runtime's own files are an input too: its version number does not change as it is worked on.
        checkpoint = source if stored else job.convert([source, _runtime_folder(), *vocabulary], formats, convert)
        if self.device not in ("auto", "cpu"):  # Only the CPU has engines.
            return [f"--model={checkpoint}", *formats, *plan]
        with job.stage("build"):
            engine = job.folder / "engine"
            write(engine, "build", f"--checkpoint-dir={checkpoint}", *plan)
        return [f"--model={engine}", *(f"--set={setting}" for setting in self.settings)]

    def _plan(self) -> list[str]:
        sizes = {"world_size": self.tp * self.dp} | {f"{module}_tp_size": self.tp for module in _SPLIT_MODULES}
        return [f"parallel_config.{name}={size}" for name, size in sizes.items() if size > 1]

    def _launcher(self, unrelayed: Path) -> list[str]:
        ranks = self.tp * self.dp
        if ranks == 1 and self.launcher == "auto":
            return [*_TREADLE]
        if self.launcher == "treadle-run" or (self.launcher == "auto" and not launch.find_mpirun()):
            accelerator = "cpu" if self.device == "auto" else self.device
            flags = [f"--accelerator={accelerator}", f"--devices={ranks}", "--prefix=others", "--no-python"]
            # The launcher keeps Bazel's import path from a user's script, but under Bazel the runtime is on it.
            path = ["env", f"PYTHONPATH={os.environ['PYTHONPATH']}"] if "PYTHONPATH" in os.environ else []
            return [sys.executable, "-m", "treadle_launcher", *flags, "--", *path, *_TREADLE]
        redirect = [sys.executable, "-I", "-S", "-c", _STDOUT_TO_FILE, str(unrelayed)]
        # Open MPI would refuse more ranks than cores, and pin each rank, with all its threads, to one core.
        return [*launch.mpirun(ranks), "--oversubscribe", "--bind-to", "none", *redirect, *_TREADLE]


def stored_format(folder: Path) -> str | None:
    """Whether a folder is a "checkpoint" or an "engine", if Treadle wrote it."""
    if not (manifest := folder / "treadle.json").exists():
        return None
    try:
        return str(json.loads(read_text(manifest))["format"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{manifest} is damaged; convert the model again") from error


def _runtime_folder() -> Path:
    spec = importlib.util.find_spec("treadle")
    if spec is None or spec.origin is None:
        raise UserError(f"Treadle's runtime is not installed for {sys.executable}")
    return Path(spec.origin).parent


def _text_flags(job: Job) -> list[str]:
    """The articles as one text, in as many windows as it is sure to fill: a word is at least a token."""
    file, text = job.folder / "articles.txt", "\n\n".join(job.articles)
    file.write_text(text, encoding="utf-8", errors="replace")
    words = len(text.split())
    window = max(min(words, _WINDOW_TOKENS), 4)
    return [f"--text-file={file}", f"--window={window}", f"--windows={min(math.ceil(words / window / 2), 16)}"]


def _speed(command: Command) -> float | None:
    """What --timing reports. Only the engine's own clock knows when loading ended: its lines may be relayed late."""
    log = "\n".join(command.stderr)
    found = re.search(r"\d+ tokens for \d+ prompts, (\d+\.\d+) a second", log)
    return float(found[1]) if found else None
