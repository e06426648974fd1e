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
    if folder.exists():
        raise UserError(f"{model} is a file; name the model's folder")
    missing = f"there is no folder {model}"
    if isinstance(model, os.PathLike) or model.startswith((".", "/", "~")) or model.endswith("/"):
        raise UserError(missing)
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    files = ["*.json", "*.jinja", "*.safetensors", "tokenizer.model"]
    try:
        return Path(huggingface_hub.snapshot_download(str(model), allow_patterns=files, ignore_patterns=["*/*"]))
    except HFValidationError as error:
        raise UserError(missing) from error
    except OSError as error:
        if len(folder.parts) > 1 and folder.parent.is_dir():
            raise UserError(missing) from error
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{missing}, and no model of that name could be downloaded: {reason}") from error
