"""Saved files and the command, in new processes."""

import collections
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treadle_common
import treadle_jit as jit
from treadle_common.errors import UserError
from treadle_jit import archive

X = torch.linspace(-1, 1, 12).reshape(3, 4)
Pair = collections.namedtuple("Pair", "total parts")

SOURCE = """
import torch

class Net(torch.nn.Module):
    irreps_in = "0e + 1o"

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0))
        self.unordered = {"a", "b", build}

    def forward(self, x):
        return (x * self.weight).sin()

def build():
    print("noise from the model")
    return Net(), (torch.ones(3, 4),)
"""


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self._weights = nn.Linear(4, 2), nn.Buffer(torch.ones(1))

    def forward(self, data, scale):
        y = self.linear(data["x"]) * scale + data["offset"]
        return Pair(y.sum(), {"y": [y], "unit": "eV"})


def python(folder, *arguments):
    packages = [str(Path(package.__file__).parents[1]) for package in (jit, treadle_common)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(packages), "PYTHONSAFEPATH": "1"}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def command(folder, *arguments, source=SOURCE):
    (folder / "my_model.py").write_text(source)
    return python(folder, "-m", "treadle_jit.cli", *arguments)


@pytest.fixture
def fast():
    return jit.optimize(Structured(), ({"x": X, "offset": X[:, :2]},), {"scale": 2}, backends=["torchscript"])


@pytest.fixture
def path(fast, tmp_path):
    jit.save(fast, tmp_path / "model.tjit")
    return tmp_path / "model.tjit"


@pytest.mark.parametrize("backend", ["torchscript", "aot_inductor"])
def test_command_saves_a_file_that_runs_without_the_source(backend, tmp_path):
    done = command(tmp_path, "my_model:build", "--backend", backend, "--json", "-o", "net.tjit")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["attempts"][0]["error"] < 1e-6
    assert f"trying {backend}" in done.stderr

    (tmp_path / "my_model.py").unlink()
    script = """
import sys, torch, treadle_jit
x = torch.randn(7, 4)
torch.testing.assert_close(treadle_jit.load("net.tjit")(x), (x * torch.arange(4.0)).sin())
assert not {"e3nn", "torch._inductor", "torch._dynamo"} & set(sys.modules), "loading imported a compiler"
"""
    loaded = python(tmp_path, "-c", script)
    assert loaded.returncode == 0, loaded.stderr


def test_command_infers_examples_and_remembers_between_processes(tmp_path):
    first, second = (command(tmp_path, "my_model:Net", "--backend=Static-Runtime").stdout for _ in range(2))
    assert first.startswith("Net: ")
    assert ("(remembered)" in first, "(remembered)" in second) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my_model"], "name one factory"),
        (["my_model:build", "-o", "missing/net.tjit"], "cannot write missing/net.tjit"),
        (["my_model:build", "--torchscript"], "--torchscript needs --output"),
        (["my_model:bulid"], "has no attribute 'bulid'"),
        (["my_model:broken"], "my_model:broken() failed: OSError: no checkpoint"),
    ],
)
def test_command_mistakes(arguments, message, tmp_path):
    done = command(tmp_path, *arguments, source="def broken(): raise OSError('no checkpoint')")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_file_has_the_present_weights_and_the_structure_of_the_result(fast, tmp_path):
    nn.init.normal_(fast.linear.weight)
    jit.save(fast, tmp_path / "model.tjit")
    data = {"offset": torch.randn(5, 2), "x": torch.randn(5, 4)}
    total, parts = jit.load(tmp_path / "model.tjit")(data, scale=2)
    expected = Structured.forward(fast, data, 2)
    assert_close((total, parts["y"]), (expected.total, expected.parts["y"]))
    assert parts["unit"] == "eV"


def test_wrong_inputs_are_refused(path):
    loaded, offset = jit.load(path), X[:, :2]
    for x, other, scale, message in [
        (torch.ones(3, 5), offset, 2, "data['x'].shape[1] is 5, but it was 4 in every example"),
        (X.double(), offset, 2, "data['x'] must be float32 of rank 2 on cpu, not float64[3, 4]"),
        (X.to("meta"), offset, 2, "not float32[3, 4] meta"),
        (X[0], offset, 2, "not float32[4]"),
        (X, offset[:2], 2, "data['offset'].shape[0] is 2 and data['x'].shape[0] is 3"),
        (X[:0], offset[:0], 2, "where data['x'].shape[0] is 0"),
        (X.numpy(), offset, 2, "not ndarray"),
        (X, offset, 3, "scale=2"),
    ]:
        with pytest.raises(UserError, match=re.escape(message)):
            loaded({"x": x, "offset": other}, scale=scale)


def test_a_file_with_no_tree_or_parameter_names_still_runs():
    loaded = jit.load(Path(__file__).with_name("formats") / "version_1.tjit")
    weight = torch.arange(4.0)
    for x in (X, X[:1], torch.randn(20, 4)):
        result = loaded(x, scale=2)
        assert_close(result.pop("forces"), 2 * weight * (x * weight).cos())
        assert result == {"unit": "eV"}
    with pytest.raises(UserError, match=r"argument 1.shape\[1\] is 3"):
        loaded(X.T, scale=2)


def test_failed_save_keeps_the_old_file(fast, path):
    before = path.read_bytes()
    with pytest.raises(UserError, match="optimize it again"):
        jit.save(fast.double(), path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"backend": "tvm"}, "unknown back end 'tvm'"),
        ({"machine": archive.machine() | {"torch": "1.0"}}, "compiled for torch 1.0"),
        ({"machine": archive.machine() | {"instructions": ["avx9000"]}}, "avx9000, which this CPU lacks"),
    ],
)
def test_file_from_elsewhere_is_refused(path, change, message):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(other := path.with_name("other"), "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, json.dumps(json.loads(data) | change) if name == "manifest.json" else data)
    with pytest.raises(UserError, match=message):
        jit.load(other)


def test_damaged_files_are_refused(path):
    whole = path.read_bytes()
    middle = len(whole) // 2
    for damaged in (b"", whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="is damaged"):
            jit.load(path)
    torch.save({}, path)
    with pytest.raises(UserError, match="not a treadle-jit module"):
        jit.load(path)
    with pytest.raises(UserError, match="No such file"):
        jit.load(path.with_name("missing"))
