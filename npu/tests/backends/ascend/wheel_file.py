"""Finds the torch-npu wheel. As a script, downloads it to the path that it is given."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

VERSION = "2.13.0"
# Only text is read from it, so every machine takes the same file.
_TAGS = ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--only-binary=:all:"]


def path():
    if "TEST_SRCDIR" in os.environ:
        import runfiles

        return Path(runfiles.Create().Rlocation("torch_npu_wheel/torch_npu.whl"))
    if given := os.environ.get("TREADLE_TORCH_NPU_WHEEL"):
        return Path(given)
    cached = Path.home() / ".cache" / "treadle" / f"torch_npu-{VERSION}.whl"
    if not cached.exists():
        download(cached)
    return cached


def download(target):
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={folder}"]
        subprocess.run([*pip, *_TAGS, f"torch-npu=={VERSION}"], check=True)
        (wheel,) = Path(folder).iterdir()
        wheel.replace(target)


if __name__ == "__main__":
    download(Path(sys.argv[1]).resolve())
