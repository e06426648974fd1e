"""The kernels' tests again: under the address sanitizer, and on emulations of the rarer instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.backends.cpu.library import supported_instruction_sets

HERE = Path(__file__).parent
LIBRARIES = HERE / "sanitized"
ALL_TESTS = f"""
files = ["{HERE}/test_" + name + ".py" for name in ("blocks", "kernels", "sampling")]
sys.exit(pytest.main(["-qxs", "-pno:cacheprovider", *files]))
"""
EMULATED = """
import sys, pytest
from treadle.backends.cpu import library
library.FOLDER = library.Path(sys.argv[1])
library.supported_instruction_sets = lambda: [sys.argv[2]]
"""

# The sanitizer guards what malloc returns, so buffers come from there instead of from whole mapped pages.
UNDER_SANITIZER = """
import sys, pytest, torch
from treadle.backends.cpu import library, memory
library.FOLDER = library.Path(sys.argv[1])
memory.reserve = lambda shape, dtype, huge_pages=False: torch.zeros(shape, dtype=dtype)
memory.WeightArena.take = staticmethod(memory.reserve)
"""
OVERRUN = """
from treadle.backends.cpu import _bindings as ops
three_rows = torch.tensor([3], dtype=torch.int32)
library.Kernels(1).run(ops.rms_norm(three_rows, torch.ones(2, 8), torch.ones(8), 0.1, False, torch.ones(2, 8)))
"""

pytestmark = pytest.mark.skipif(not LIBRARIES.exists(), reason="needs the libraries that Bazel builds")


def run_sanitized(program):
    linked = subprocess.check_output(["ldd", LIBRARIES / "libkernels_portable.so"], text=True).split()
    preload = [path for name in ("/libasan.", "/libstdc++.") for path in linked if name in path]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", UNDER_SANITIZER + program, LIBRARIES]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_kernels_stay_inside_their_buffers():
    result = run_sanitized(ALL_TESTS)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif("avx2" not in supported_instruction_sets(), reason="the emulations are built for AVX2")
@pytest.mark.parametrize("name", ["arm_dotprod", "avx_vnni"])
def test_an_emulated_instruction_set(name):
    command = [sys.executable, "-c", EMULATED + ALL_TESTS, HERE / "emulated", name]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_overrun_would_be_caught():
    assert "heap-buffer-overflow" in run_sanitized(OVERRUN).stderr
