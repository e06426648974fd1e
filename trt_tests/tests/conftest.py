"""A user's project in a folder with spaces, on a machine whose programs the test writes."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import treadle_common
import treadle_qualify

PATIENCE = 180  # Seconds; only a failing test waits this long.

NVIDIA_SMI = """
    gpus = {gpus!r}
    if sys.argv[1] == "-L":
        for index, (name, _, _) in enumerate(gpus):
            print(f"GPU {{index}}: {{name}} (UUID: GPU-{{index}}abc)")
    elif sys.argv[1] == "nvlink":
        print("GPU 0:", *["\\n\\t Link 0: 26.562 GB/s"] * ("SXM" in gpus[int(sys.argv[-1][4])][0]))
    else:
        assert sys.argv[1:] == ["--query-gpu=uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
        for index, row in enumerate(gpus):
            print(f"GPU-{{index}}abc", *row, sep=", ")
"""


class Project:
    patience = PATIENCE

    def __init__(self, folder):
        self.folder = folder
        # What installing the package leaves for pytest to find.
        self.write("site/treadle-0.dist-info/METADATA", "Metadata-Version: 2.1\nName: treadle\nVersion: 0\n")
        self.write("site/treadle-0.dist-info/entry_points.txt", "[pytest11]\ntreadle_qualify = treadle_qualify\n")
        self.write("pytest.ini", "[pytest]\naddopts = --strict-markers -p no:cacheprovider -p no:hypothesispytest\n")
        self.write("bin/python3", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n').chmod(0o755)
        roots = [Path(package.__file__).absolute().parents[1] for package in (treadle_qualify, treadle_common)]
        self.environment = {
            "PATH": str(folder / "bin"),
            "HOME": os.environ.get("HOME", str(folder)),
            "PYTHONPATH": os.pathsep.join(map(str, [folder / "site", *roots])),
            "ASCEND_RT_VISIBLE_DEVICES": "",
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def program(self, name, body):
        self.write(f"bin/{name}.py", "import json, os, sys\n" + textwrap.dedent(body))
        self.write(f"bin/{name}", f'#!/bin/sh\nexec "{sys.executable}" -S "$0.py" "$@"\n').chmod(0o755)

    def gpus(self, *gpus):
        self.program("nvidia-smi", NVIDIA_SMI.format(gpus=gpus))

    def python(self, *arguments, **variables):
        command = [sys.executable, *map(str, arguments)]
        environment = self.environment | variables
        return subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=PATIENCE
        )

    def pytest(self, *arguments, **variables):
        """The finished process, with `outcomes`: each test's name, in order, to its outcome and message."""
        report = self.folder / "junit.xml"
        report.unlink(missing_ok=True)
        temporary = f"--basetemp={self.folder.parent / 'inner tmp'}"
        run = self.python("-m", "pytest", f"--junit-xml={report}", temporary, *arguments, **variables)
        run.outcomes = {}
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            problems = [f"{child.tag}: {child.get('message')}" for child in case if child.get("message")]
            run.outcomes[case.get("name")] = problems[0] if problems else "passed"
        return run

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.01)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my project")


@pytest.fixture(autouse=True)
def _built_in_data(pytestconfig, monkeypatch):
    """--datasets-root is for the suites. These tests know the answers to the built-in articles."""
    monkeypatch.setattr(pytestconfig.option, "qualify_datasets_root", None, raising=False)
