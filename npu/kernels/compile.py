"""Builds the kernels and their bindings without Bazel or torch. Run as a script, it builds them into the checkout."""

import concurrent.futures
import os
import platform
import runpy
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

KERNELS = Path(__file__).absolute().parent
ROOT = KERNELS.parents[1]
PACKAGE = ROOT / "npu/treadle/backends/cpu"


def build(output: Path) -> list[Path]:
    """Writes the bindings, and a library for each instruction set of this machine's architecture, into `output`."""
    sys.path.insert(0, str(ROOT / "codegen"))
    from treadle_codegen.kernel_ops.generate import generate

    recipe = runpy.run_path(str(KERNELS / "sources.bzl"))
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    built = [output / "_bindings.py"]
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        generated = Path(scratch, "npu/kernels")
        generated.mkdir(parents=True)
        generate(KERNELS / "ops.yaml", generated / "ops.h", generated / "dispatch.cc", built[0])
        sets = recipe["INSTRUCTION_SETS"]
        compiles, links = {}, []
        for name, target in sets.items():
            if target["machine"] not in (None, platform.machine()):
                continue
            objects = []
            for source, built_for in _sources(recipe, name, generated / "dispatch.cc"):
                objects.append(Path(scratch, f"{built_for}_{source.stem}.o"))
                flags = [*recipe["COMPILE_FLAGS"], *sets[built_for]["flags"], f"-I{ROOT}", f"-I{scratch}"]
                compiles[objects[-1]] = [*compiler, *flags, "-c", source, "-o", objects[-1]]
            built.append(output / f"libkernels_{name}.so")
            links.append([*compiler, *recipe["LINK_FLAGS"], "-shared", *objects, "-o", built[-1]])
        try:
            list(pool.map(subprocess.check_call, compiles.values()))
            list(pool.map(subprocess.check_call, links))
        except FileNotFoundError:
            sys.exit(
                f"Treadle's kernels need a C++17 compiler, and {compiler[0]} was not found; install g++ or set CXX"
            )
    return built


def _sources(recipe: dict[str, Any], name: str, dispatcher: Path) -> list[tuple[Path, str]]:
    """A library's sources, each with the instruction set that it is compiled for."""
    base = recipe["INSTRUCTION_SETS"][name]["base"]
    if not base:
        return [(source, name) for source in (dispatcher, *(KERNELS / file for file in recipe["SOURCES"]))]
    kept = [each for each in _sources(recipe, base, dispatcher) if each[0].name not in recipe["REPLACED_SOURCES"]]
    return [*kept, (KERNELS / recipe["DOT_SOURCE"], name)]


if __name__ == "__main__":
    build(PACKAGE)
