"""`treadle convert`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from treadle.cli.shared_flags import SourceFlags
from treadle.configure import configure
from treadle.settings import Dtype
from treadle_common import command
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Options(SourceFlags):
    """Writes a portable safetensors checkpoint with its tokenizer, a tensor at a time. --model takes the result."""

    output_dir: Path = flag("A folder that is new or empty.")
    quant: Literal["none", "int8", "int4"] = flag(
        "The matrices' format. int4 is calibrated on text that the model writes, which takes minutes.", default="int8"
    )
    dtype: Dtype = flag("The type of the embedding and of unquantised matrices; auto keeps it.", default="auto")
    threads: int | None = flag("The kernels' threads. Default: the CPUs allowed.", default=None, minimum=1)


def run(argv: list[str]) -> None:
    options = command.parse(Options, argv, "treadle convert --model NAME_OR_FOLDER --output-dir PATH [flags]")

    from treadle import export, source  # They import torch, which --help should not wait for.

    model, settings = configure(
        options.model,
        options.recipe,
        options.set,
        to_run=False,
        quant=options.quant,
        dtype=options.dtype,
        threads=options.threads,
    )
    export.convert(source.open_source(model, options.revision, options.vocab_file), options.output_dir, settings)
    print(options.output_dir)
