"""A real model, unless told otherwise SmolLM2-135M-Instruct: from Bazel's runfiles, or else from the hub."""

import os
from pathlib import Path

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def folder(name=NAME, repository="smollm2_135m"):
    if "TEST_SRCDIR" in os.environ:
        import runfiles

        return Path(runfiles.Create().Rlocation(f"{repository}/model/config.json")).parent
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
