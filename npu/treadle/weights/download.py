"""Fetches a model from the Hugging Face hub into the cache that other tools share."""

from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from treadle.config.adapters import ADAPTER_CONFIG
from treadle.config.pooling import POOLING_FILES
from treadle.weights import tensors
from treadle.weights.gguf import names
from treadle.weights.hub_cache import note_absent
from treadle.weights.manifest import SMALL_FILES
from treadle_common.errors import TreadleError, UserError

_TIMEOUT_SECONDS = 10  # For the list of files. A model that is cached then starts without it.


def download(
    name: str, revision: str | None, vet: Callable[[Path], object], needs_tokenizer: bool, needs_weights: bool
) -> Path:
    hub = huggingface_hub.HfApi()
    try:
        files = _files(hub, name, revision)
        if "config.json" not in files:
            raise tensors.no_config(name, files)
        if tensors.SINGLE_FILE not in files and tensors.INDEX_FILE not in files:
            raise tensors.no_safetensors(name, files)
        if ADAPTER_CONFIG in files and any(file.startswith("adapter_model.") for file in files):
            raise UserError(
                f"{name} has an adapter beside its weights; fetch it with `hf download`, and name its folder"
            )
        folder = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent
        # As in transformers, the single file wins. An index beside it is left from an earlier upload.
        is_sharded = tensors.SINGLE_FILE not in files
        for file in filter(files.__contains__, [*SMALL_FILES, *POOLING_FILES, *[tensors.INDEX_FILE] * is_sharded]):
            hub.hf_hub_download(name, file, revision=folder.name)
        note_absent(folder, {*SMALL_FILES, *POOLING_FILES} - set(files))
        vet(folder)
        if needs_tokenizer and "tokenizer.json" not in files:
            raise UserError(f"{name} has no tokenizer.json; name a SentencePiece model with --vocab-file")
        for file in (tensors.shard_names(folder) if is_sharded else [tensors.SINGLE_FILE]) * needs_weights:
            hub.hf_hub_download(name, file, revision=folder.name)
    except TreadleError:
        raise
    except Exception as error:  # Each release of the client has its own HTTP library, with its own errors.
        raise _explain_failure(name, revision, error) from error
    return folder


def download_gguf(name: str, revision: str | None, tag: str) -> Path:
    """Returns the first part."""
    hub = huggingface_hub.HfApi()
    try:
        parts = names.choose(name, _files(hub, name, revision), tag)
        paths = [hub.hf_hub_download(name, part, revision=revision) for part in parts]
    except TreadleError:
        raise
    except Exception as error:  # As in `download`.
        raise _explain_failure(name, revision, error) from error
    return Path(paths[0])


def download_config(name: str, revision: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision))
    except Exception as error:  # As in `download`.
        raise _explain_failure(name, revision, error) from error


def _files(hub: huggingface_hub.HfApi, name: str, revision: str | None) -> list[str]:
    return [file.rfilename for file in hub.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS).siblings or []]


def _explain_failure(name: str, revision: str | None, error: BaseException) -> UserError:
    if isinstance(error, errors.GatedRepoError):
        return UserError(
            f"{name} is gated: ask for access at https://huggingface.co/{name}, "
            "then set HF_TOKEN or run `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"{name} has no revision {revision!r} on the hub")
    refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)
    if refused and not isinstance(error, errors.EntryNotFoundError):
        return UserError(
            f"unknown model {name}: it is not a folder, and the hub did not offer it; "
            "check the name, or set HF_TOKEN if it is private"
        )
    reason = str(error).strip().partition("\n")[0]
    return UserError(f"{name} is not a folder or a cached model, and downloading it failed: {reason}")
