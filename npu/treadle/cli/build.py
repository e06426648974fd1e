"""`treadle build`"""

from dataclasses import dataclass
from pathlib import Path

from treadle.cli.shared_flags import RecipeFlags
from treadle.configure import configure, report_unused
from treadle.settings import Device, Dtype, Quant, Settings
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag


@dataclass(frozen=True, kw_only=True)
class Options(RecipeFlags):
    """Packs a checkpoint for this device and the recipe's ranks. --model takes the engine."""

    checkpoint_dir: Path = flag("What `treadle convert` wrote.")
    output_dir: Path = flag("A folder that is new or empty.")
    device: Device = flag("What to pack for; auto is the CPU.", default="auto")
    quant: Quant = flag("auto is the checkpoint's format. Only `convert` calibrates int4.", default="auto")
    dtype: Dtype = flag("As in `treadle generate`.", default="auto")
    max_context: int | None = flag("Most tokens in a sequence. Default: the model's.", default=None, minimum=1)
    max_batch_size: int | None = flag(
        f"Most sequences in a step. Default: {Settings.max_batch_size}.", default=None, minimum=1
    )


def run(argv: list[str]) -> None:
    options = command.parse(Options, argv, "treadle build --checkpoint-dir PATH --output-dir PATH [flags]")
    if not options.checkpoint_dir.is_dir():
        raise UserError(f"there is no folder {options.checkpoint_dir}; make a checkpoint with `treadle convert`")

    from treadle import export, source  # They import torch, which --help should not wait for.

    checkpoint = source.open_source(options.checkpoint_dir.absolute())
    if checkpoint.manifest is None:
        raise UserError(f"{options.checkpoint_dir} is not a Treadle checkpoint; make one with `treadle convert`")
    _, settings = configure(
        options.checkpoint_dir,
        options.recipe,
        options.set,
        quant=checkpoint.manifest.quant if options.quant == "auto" else options.quant,
        dtype=options.dtype,
        device=options.device,
        max_context=options.max_context,
        max_batch_size=options.max_batch_size,
    )
    report_unused(settings)
    export.build(checkpoint, options.output_dir, settings)
    print(options.output_dir)
