"""Copies of a model with the faults that real conversions have. Each loads without complaint."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def wrong_rope_base(model: Path, copy: Path) -> Path:
    """Llama's default of 10,000, as when a converter misses the key."""
    _copy(model, copy)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"rope_theta": 10000}))
    return copy


def swapped_shards(model: Path, copy: Path, ranks: int) -> Path:
    """Ranks 0 and 1 have each other's slice of every attention output projection."""
    for name, weight in _weights(_copy(model, copy)):
        if name.endswith("o_proj.weight"):
            shards = weight.reshape(len(weight), ranks, -1)
            shards[:, [0, 1]] = shards[:, [1, 0]]
    return copy


def one_nan(model: Path, copy: Path) -> Path:
    for name, weight in _weights(_copy(model, copy)):
        if name.startswith("model.norm."):
            weight[:2] = 0x7FC0  # In bfloat16, and as both halves of a float32.
    return copy


def _copy(model: Path, copy: Path) -> Path:
    return shutil.copytree(model, copy, copy_function=shutil.copyfile)


def _weights(model: Path) -> Iterator[tuple[str, NDArray[np.uint16]]]:
    """Each tensor as a writable view of 16-bit words: NumPy has no bfloat16, and torch takes seconds to import."""
    file = np.memmap(model / "model.safetensors", np.uint8, "r+")
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    for name, entry in json.loads(file[8:start].tobytes()).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            words = file[start + first : start + last].view(np.uint16)
            yield name, words.reshape(math.prod(entry["shape"][:-1]), -1) if len(entry["shape"]) > 1 else words
    file.flush()
