"""Finding mpirun and a model's files, which more than one driver does."""

import os
import shutil
from pathlib import Path

from treadle_common.errors import UserError


def find_mpirun() -> str | None:
    """$MPIRUN, or else the one on PATH."""
    program = shutil.which(os.environ.get("MPIRUN") or "mpirun")
    return program and os.path.abspath(program)


def mpirun(ranks: int) -> list[str]:
    if not (program := find_mpirun()):
        raise UserError("there is no mpirun; install Open MPI, or name its mpirun in MPIRUN")
    return [program, "-n", str(ranks), "--allow-run-as-root"]


def model_folder(model: str | os.PathLike[str]) -> Path:
    """A folder as it is, or a hub model's download."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder.absolute()
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    files = ["*.json", "*.jinja", "*.safetensors", "tokenizer.model"]
    try:
        return Path(huggingface_hub.snapshot_download(str(model), allow_patterns=files, ignore_patterns=["*/*"]))
    except HFValidationError as error:
        raise UserError(f"{model} is neither a folder nor a hub name") from error
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{model} is not a folder, and the hub did not give it: {reason}") from error
