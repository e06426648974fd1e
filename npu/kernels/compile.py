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
        sources = [generated / "dispatch.cc", *(path for each in recipe["SOURCES"] for path in KERNELS.glob(each))]
        compiles, links = [], []
        try:
            for name, target in recipe["INSTRUCTION_SETS"].items():
                command = [*compiler, *recipe["COMPILE_FLAGS"], *target["flags"], f"-I{ROOT}", f"-I{scratch}"]
                if target["machine"] and not (target["machine"] == platform.machine() and _is_known(command)):
                    continue
                objects = {source: Path(scratch, f"{name}_{source.stem}.o") for source in sorted(sources)}
                compiles += [[*command, "-c", source, "-o", path] for source, path in objects.items()]
                built.append(output / f"libkernels_{name}.so")
                links.append([*compiler, *recipe["LINK_FLAGS"], "-shared", *objects.values(), "-o", built[-1]])
            list(pool.map(subprocess.check_call, compiles))
            list(pool.map(subprocess.check_call, links))
        except FileNotFoundError:
            sys.exit(
                f"Treadle's kernels need a C++17 compiler, and {compiler[0]} was not found; install g++ or set CXX"
            )
    return built


def _is_known(command: list[str]) -> bool:
    """A compiler that is older than an instruction set refuses its flags, and the other sets are built without it."""
    return not subprocess.run([*command, "-fsyntax-only", "-xc++", os.devnull]).returncode


if __name__ == "__main__":
    build(PACKAGE)
