"""`treadle-run consolidate`: one file from a checkpoint that `torch.distributed.checkpoint` saved in shards."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from treadle_common import atomic, command
from treadle_common.errors import UserError
from treadle_common.flags import flag
from treadle_launcher.outcome import PROGRAM

USAGE = f"{PROGRAM} consolidate FOLDER [--output-file FILE]"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags:
    """Merges a sharded checkpoint into one file for torch.load. Its files are unpickled, so use one that you trust."""

    output_file: Path | None = flag("The file to write. Default: FOLDER.consolidated.", default=None, metavar="FILE")


def run(argv: list[str]) -> None:
    """Runs the subcommand, and prints the name of the file."""
    options, folders = command.parse_with_arguments(_Flags, argv, USAGE)
    if len(folders) != 1:
        raise UserError(f"name one checkpoint folder: {USAGE}")
    folder = Path(os.path.abspath(folders[0]))
    if not folder.is_dir():
        raise UserError(f"{folders[0]} is not a folder; name the one that holds the shards")
    if not (folder / ".metadata").is_file():
        raise UserError(f"{folders[0]} has no .metadata: it is no sharded checkpoint, or was not saved to its end")
    output = options.output_file or Path(f"{folder}.consolidated")
    if output.exists():
        raise UserError(f"{output} exists already; remove it, or name another with --output-file")

    import torch  # After the checks, as it takes seconds.

    with atomic.replacing(output) as partial, partial.open("wb") as file:
        torch.save(_load(folder), file)
    print(output)


def _load(folder: Path) -> dict[str, Any]:
    import torch
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    # torch's public dcp_to_torch_save makes this call too, but writes its file before anything can be added.
    checkpoint: dict[str, Any] = {}
    try:
        _load_state_dict(checkpoint, FileSystemReader(folder), planner=_EmptyStateDictLoadPlanner(), no_dist=True)
        if (extra := folder / "meta.pt").is_file():  # Where Fabric keeps all but models and optimizers.
            checkpoint |= torch.load(extra, map_location="cpu", weights_only=False)
    except (CheckpointException, Exception) as error:  # Unpickling can raise anything.
        cause = error.failures[0][0] if isinstance(error, CheckpointException) else error
        problem = f"{type(cause).__name__}: {cause}".splitlines()[0]
        raise UserError(f"cannot read the checkpoint in {folder}: {problem}") from error
    return checkpoint
