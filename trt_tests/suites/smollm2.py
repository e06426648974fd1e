"""The SmolLM2 models, and what the suites ask of them."""

import os
from pathlib import Path

from treadle_qualify import Task
from treadle_qualify.drivers.launch import model_folder

TASK = Task(prompt="Summarize in one sentence: {article}", chat=True, max_new_tokens=32)


def folder(size: str) -> Path:
    """From Bazel's runfiles, or else from the hub."""
    if runfiles := os.environ.get("TEST_SRCDIR"):
        return Path(runfiles, f"smollm2_{size.lower()}", "model")
    return model_folder(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
