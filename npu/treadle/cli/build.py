"""`treadle build`"""

from dataclasses import dataclass
from pathlib import Path

from treadle.config.options import Device, Dtype, Options, Quant, RecipeOptions, same_flag
from treadle.runtime.settings import resolve
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Flags(RecipeOptions):
    """Packs a checkpoint for this device and the recipe's ranks. --model takes the engine."""

    checkpoint_dir: Path = flag("What `treadle convert` wrote.")
    output_dir: Path = flag("A folder that is new or empty.")
    device: Device = flag("What to pack for; auto is the CPU.", default="auto")
    quant: Quant = flag("auto is the checkpoint's format. Only `convert` calibrates int4.", default="auto")
    dtype: Dtype = same_flag("dtype")
    max_context: int | None = same_flag("max_context")
    max_batch_size: int | None = same_flag("max_batch_size")


def run(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "treadle build --checkpoint-dir PATH --output-dir PATH [flags]")
    if not flags.checkpoint_dir.is_dir():
        raise UserError(f"there is no folder {flags.checkpoint_dir}; make a checkpoint with `treadle convert`")

    from treadle.runtime import export, source  # They import torch, which --help should not wait for.

    checkpoint = source.open_source(flags.checkpoint_dir.absolute())
    if checkpoint.manifest is None:
        raise UserError(f"{flags.checkpoint_dir} is not a Treadle checkpoint; make one with `treadle convert`")
    stated = {name: value for name, value in vars(flags).items() if not name.endswith("_dir")}
    stated["quant"] = checkpoint.manifest.quant if flags.quant == "auto" else flags.quant
    settings = resolve(Options(model=flags.checkpoint_dir, **stated))
    settings.report_unused()
    export.build(checkpoint, flags.output_dir, settings)
    print(flags.output_dir)
