"""`treadle convert`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from treadle.config.options import Dtype, Options, SourceOptions, same_flag
from treadle.runtime.settings import resolve
from treadle_common import command
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Flags(SourceOptions):
    """Writes a portable safetensors checkpoint with its tokenizer, a tensor at a time. --model takes the result."""

    output_dir: Path = flag("A folder that is new or empty.")
    quant: Literal["none", "int8", "int4"] = flag(
        "The matrices' format. int4 is calibrated on text that the model writes, which takes minutes.", default="int8"
    )
    dtype: Dtype = flag("The type of the embedding and of unquantised matrices; auto keeps it.", default="auto")
    threads: int | None = same_flag("threads")


def run(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "treadle convert --model NAME_OR_FOLDER --output-dir PATH [flags]")

    from treadle.runtime import export, source  # They import torch, which --help should not wait for.

    stated = {name: value for name, value in vars(flags).items() if name != "output_dir"}
    settings = resolve(Options(**stated), to_run=False)
    model = source.open_source(settings.model, settings.revision, settings.vocab_file)
    export.convert(model, flags.output_dir, settings)
    print(flags.output_dir)
