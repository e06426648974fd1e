"""`treadle-qualify`"""

import contextlib
import os
import shlex
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag
from treadle_qualify import dataset, gates, pipeline
from treadle_qualify.drivers.interface import Driver
from treadle_qualify.drivers.launch import model_folder
from treadle_qualify.drivers.server import OpenAIServer
from treadle_qualify.drivers.tensorrt_llm import TensorRTLLM
from treadle_qualify.drivers.treadle import Launcher, Treadle, stored_format
from treadle_qualify.report import terminal
from treadle_qualify.task import Task

_MODEL = "NAME_OR_FOLDER"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Converts, builds, runs and scores a model, and gates it against a reference. Exits 1 if it does not pass.

    The engine is Treadle, unless --url, --server-command or --trtllm-example names another.
    """

    model: str | None = flag("A hub name or a folder; for a server, its name there.", default=None, metavar=_MODEL)
    quant: Literal["int8", "int4", "none"] = flag("The weights' format. int4 is for Treadle.", default="int8")
    dtype: str = flag("The type of unquantised weights.", default="auto", metavar="TYPE")
    tp: int = flag("Tensor-parallel ranks.", default=1, minimum=1)
    vocab_file: Path | None = flag("A SentencePiece model, in place of the model's tokenizer.", default=None)
    dp: int = flag("Treadle's data-parallel replicas.", default=1, minimum=1)
    device: str = flag("Treadle's device.", default="auto", metavar="NAME")
    threads: int | None = flag("The threads of each Treadle rank, the reference's too.", default=None, minimum=1)
    launcher: Launcher = flag("What starts Treadle's ranks; auto is mpirun if there is one.", default="auto")
    set: tuple[str, ...] = flag("A setting for Treadle's --set.", default=(), metavar="SECTION.KEY=VALUE")
    url: str | None = flag("A running OpenAI-style server.", default=None, metavar="URL")
    server_command: str | None = flag("Starts such a server on {port}. No shell runs it.", default=None)
    api_key: str | None = flag("That server's key. Default: $TREADLE_QUALIFY_API_KEY.", default=None, metavar="KEY")
    trtllm_example: Path | None = flag("The folder of a TensorRT-LLM convert_checkpoint.py.", default=None)

    reference_model: str | None = flag(
        "The model that Treadle runs in float32 as the reference. Default, if Treadle is the engine: --model.",
        default=None,
        metavar=_MODEL,
    )
    reference_url: str | None = flag("A running server as the reference.", default=None, metavar="URL")
    reference: bool = flag("--no-reference drops the float32 runs, and the gates that need them.", default=True)

    datasets_root: Path | None = flag("summarize.jsonl, or its folder. Default: 32 built-in articles.", default=None)
    samples: int | None = flag("How many articles. Default: all.", default=None, minimum=2)
    prompt: str = flag("The text round {article}.", default=Task.prompt)
    chat: bool = flag("Make each prompt a user's message.", default=False)
    max_new_tokens: int = flag("Most tokens in a summary.", default=Task.max_new_tokens, minimum=1)

    rouge1: float = flag("ROUGE-1 must be above this, on a scale of 0 to 100.", default=gates.Rouge.threshold)
    rouge2: float | None = flag("Likewise for ROUGE-2.", default=None)
    rouge_l: float | None = flag("Likewise for ROUGE-L.", default=None)
    must_catch: float = flag("The drop in ROUGE-1 that the paired test must be able to see.", default=10)
    max_kl: float | None = flag("Most nats from the reference. Default, for Treadle: 0.05.", default=None)
    max_perplexity_ratio: float | None = flag("To the reference's. Default, for Treadle: 1.05.", default=None)
    min_agreement: float | None = flag("The share of words that must match the reference's.", default=None)
    min_speed_ratio: float | None = flag("To the reference's tokens a second.", default=None)

    output_dir: Path = flag("Where the reports and logs go.", default=Path("qualify-report"))
    workspace: Path | None = flag("Keeps conversions for later runs. Default: a temporary folder.", default=None)
    timeout: float = flag("Most seconds for any one command.", default=Task.timeout)


def main() -> NoReturn:
    command.run("treadle-qualify", _run)


def _run(argv: list[str]) -> int:
    options = command.parse(Options, argv, f"treadle-qualify --model {_MODEL} [flags]")
    # A CI job is cancelled by SIGTERM, and should still leave a report and no scratch files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    engine = _engine(options)
    reference = _reference(options, engine)
    chosen = _gates(options, engine, reference)
    task = Task(
        prompt=options.prompt,
        chat=options.chat,
        samples=options.samples,
        max_new_tokens=options.max_new_tokens,
        timeout=options.timeout,
    )
    with contextlib.ExitStack() as stack:
        workspace = options.workspace or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qualify-")))
        try:
            workspace.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot make {workspace}: {error.strerror}") from error
        result = pipeline.run(
            engine,
            chosen,
            reference=reference,
            task=task,
            data=options.datasets_root or dataset.SHIPPED,
            workspace=workspace.absolute(),
            output=options.output_dir.absolute(),
            title=options.model or str(engine),
        )
    print(terminal.summary(result))
    return 0 if result.passed else 1


def _engine(options: Options) -> Driver:
    treadle_only = ["dp", "device", "launcher", "set"]
    if (options.url or options.server_command or options.trtllm_example) and not options.reference_model:
        _refuse(options, ["threads"], "an engine other than Treadle, unless it is for a --reference-model")
    if options.url or options.server_command:
        _refuse(options, [*treadle_only, "quant", "dtype", "tp", "vocab_file", "trtllm_example"], "a server")
        try:
            words = shlex.split(options.server_command or "")
        except ValueError as error:
            raise UserError(f"cannot read --server-command: {error}") from error
        api_key = options.api_key or os.environ.get("TREADLE_QUALIFY_API_KEY")
        return OpenAIServer(url=options.url, command=words, model=options.model, api_key=api_key)
    if not options.model:
        raise UserError("give --model, or a server's --url or --server-command; see --help")
    if options.trtllm_example:
        # Its speed comes from summarize.py, which this command does not run.
        _refuse(options, [*treadle_only, "min_speed_ratio"], "TensorRT-LLM")
        if options.quant == "int4":
            raise UserError("--quant int4 does not go with TensorRT-LLM")
        return TensorRTLLM(
            options.model,
            example_root=options.trtllm_example,
            dtype=TensorRTLLM.dtype if options.dtype == "auto" else options.dtype,
            weight_only=options.quant == "int8",
            tp=options.tp,
            vocab_file=options.vocab_file,
        )
    return Treadle(
        options.model,
        quant=options.quant,
        dtype=options.dtype,
        device=options.device,
        tp=options.tp,
        dp=options.dp,
        threads=options.threads,
        launcher=options.launcher,
        vocab_file=options.vocab_file,
        settings=options.set,
        baseline=options.reference_model,
    )


def _refuse(options: Options, names: list[str], context: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(Options, name):
            raise UserError(f"--{name.replace('_', '-')} does not go with {context}")


def _reference(options: Options, engine: Driver) -> Driver | None:
    if not options.reference:
        _refuse(options, ["reference_model", "reference_url"], "--no-reference")
        return None
    if options.reference_url:
        if not isinstance(engine, Treadle):  # For which it is the baseline of KL divergence and perplexity.
            _refuse(options, ["reference_model"], "--reference-url")
        return OpenAIServer(url=options.reference_url)
    model = options.reference_model or (options.model if isinstance(engine, Treadle) else None)
    if model is None:
        return None
    if stored_format(model_folder(model)):  # A wrong name is found now, and not after the engine's run.
        raise UserError(f"{model} is converted; name its source with --reference-model, or pass --no-reference")
    return Treadle.float32(model, threads=options.threads, vocab_file=options.vocab_file)


def _gates(options: Options, engine: Driver, reference: Driver | None) -> list[gates.Gate]:
    chosen: list[gates.Gate] = [gates.Rouge(options.rouge1)]
    if options.rouge2 is not None:
        chosen.append(gates.Rouge(options.rouge2, "rouge2"))
    if options.rouge_l is not None:
        chosen.append(gates.Rouge(options.rouge_l, "rougeL"))
    chosen.append(gates.WrongArticle())
    if reference is None:
        needing = ["max_kl", "max_perplexity_ratio", "min_agreement", "min_speed_ratio"]
        _refuse(options, needing, "a run that has no reference")
        return chosen
    chosen.append(gates.Paired(must_catch=options.must_catch))
    if isinstance(engine, Treadle):
        chosen.append(gates.KLDivergence() if options.max_kl is None else gates.KLDivergence(options.max_kl))
    else:
        if isinstance(engine, TensorRTLLM):
            _refuse(options, ["max_kl"], "--trtllm-example; qualify trtllm-serve with --server-command")
        if options.max_kl is not None:
            chosen.append(gates.KLDivergence(options.max_kl))
        if type(engine) is not type(reference):
            _refuse(options, ["max_perplexity_ratio"], "a reference of another kind; compare two servers")
    if options.max_perplexity_ratio is not None:
        chosen.append(gates.Perplexity(options.max_perplexity_ratio))
    elif isinstance(engine, Treadle):
        chosen.append(gates.Perplexity())
    if options.min_agreement is not None:
        chosen.append(gates.Agreement(options.min_agreement))
    if options.min_speed_ratio is not None:
        chosen.append(gates.Speed(options.min_speed_ratio))
    return chosen


if __name__ == "__main__":
    main()
