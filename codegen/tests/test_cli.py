import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from torchgen import gen
from torchgen.context import native_function_manager
from torchgen.model import NativeFunctionsGroup, NativeFunctionsViewGroup
from torchgen.static_runtime import generator

import treadle_codegen
from treadle_codegen import schemas

SMALL = Path(__file__).parent.absolute() / "aten"
OUTPUTS = ("-p", "ops.cpp", "-t", "test.cc")


def codegen(folder, *arguments, seed="0"):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONHASHSEED": seed}
    command = [sys.executable, "-m", "treadle_codegen.cli", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def registered(path):
    return re.findall(r'\{"aten::([\w.]+)",\s+general_', path.read_text())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    result = codegen(folder, *OUTPUTS, "--report")
    assert result.returncode == 0, result.stderr
    return folder, result.stdout.splitlines()


def test_every_group_of_the_wheel_is_generated_or_reported(whole):
    folder, lines = whole
    labels, counts = zip(*(line.split(" grouped native ops: ") for line in lines[-3:]), strict=True)
    assert labels == ("total", "structured", "generated")
    assert int(counts[2]) == (folder / "test.cc").read_text().count("TEST(OutVariant, ") >= 400

    parsed = schemas.load(schemas.WHEEL_SOURCE)
    generated = registered(folder / "ops.cpp")
    reasons = dict(line.split(": ", 1) for line in lines[:-3])
    everything = [str(f.func.name) for f in (*(group.functional for group in parsed.groups), *parsed.views)]
    left_out = [name for name, reason in reasons.items() if not reason.startswith("it calls the functional form")]
    assert sorted([*generated, *left_out]) == sorted(everything)
    assert "auto-generated" in reasons["prod"]
    assert {"topk", "sort", "max.dim", "amax", "cumsum", "gelu", "hstack", "movedim.int"} <= set(generated)
    assert reasons["bernoulli"] == "it is random"

    # A misspelt name among the special cases would otherwise just match nothing.
    table = yaml.safe_load(Path(treadle_codegen.__file__).with_name("special_cases.yaml").read_text())
    known = {form for name in everything for form in (name, name.partition(".")[0], f"{name}.default")}
    named = [name for rule in table["left_out"] + table["covered"] + table["inputs"] for name in rule["ops"]]
    assert set(named) <= known


def test_everything_that_torchs_generator_covers_is_covered(whole):
    functions = schemas.load(schemas.WHEEL_SOURCE).functions
    groups = [g for g in gen.get_grouped_native_functions(functions) if isinstance(g, NativeFunctionsGroup)]
    views = [g for g in gen.get_grouped_by_view_native_functions(functions) if isinstance(g, NativeFunctionsViewGroup)]
    theirs = set()
    for group, function in [*((g, g.functional) for g in groups), *((g, g.view) for g in views)]:
        with native_function_manager(group):
            if generator.is_supported(group):
                theirs.add(str(function.func.name))
    assert {"_softmax", "prod", "_conj"} < theirs
    assert theirs - set(registered(whole[0] / "ops.cpp")) == set()


@pytest.mark.parametrize("root", ["caffe2", "."])
def test_with_no_flags_it_writes_the_files_of_torchs_generator(tmp_path, root):
    # torch's generator cannot be imported, so its three defaults are read from its text.
    text = Path(generator.__file__).with_name("gen_static_runtime_ops.py").read_text()
    source, ops, tests = (tmp_path / root / path for path in re.findall(r'default="caffe2/(.*)"', text))
    shutil.copytree(SMALL, source)
    for path in (ops, tests):
        path.parent.mkdir(parents=True)
    assert codegen(tmp_path).returncode == 0
    assert registered(ops) == ["blend", "blend.mode", "window"]
    assert "TEST(OutVariant, blend_mode)" in tests.read_text()


def test_with_no_flags_and_no_tree_it_says_what_to_do(tmp_path):
    result = codegen(tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "no caffe2/aten/src/ATen" in result.stderr


def test_output_is_the_same_on_every_run_and_in_every_folder(whole, tmp_path):
    (tmp_path / "_clang-format").write_text("BasedOnStyle: GNU\n")
    assert codegen(tmp_path, *OUTPUTS, seed="1").returncode == 0
    (tmp_path / "_clang-format").unlink()
    assert contents(tmp_path) == contents(whole[0])


def test_long_flags_and_counts(tmp_path):
    flags = ["--source-path", SMALL, "--generated-ops-cpp-path=ops.cpp", "--generated_ops_test_cpp_path", "test.cc"]
    assert codegen(tmp_path, *flags).stdout == (
        "total grouped native ops: 5\nstructured grouped native ops: 3\ngenerated grouped native ops: 2\n"
    )
    assert registered(tmp_path / "ops.cpp") == ["blend", "blend.mode", "window"]
    assert max(map(len, (tmp_path / "ops.cpp").read_text().splitlines())) <= 120

    os.utime(tmp_path / "ops.cpp", (1, 1))
    assert codegen(tmp_path, *flags).returncode == 0
    assert (tmp_path / "ops.cpp").stat().st_mtime == 1


def test_shards_hold_each_operator_once(tmp_path):
    assert codegen(tmp_path, "-s", SMALL, *OUTPUTS, "--shards", 3, "--only", "blend.mode, window").returncode == 0
    shards = re.split(r"TREADLE_SHARD == \d", (tmp_path / "ops.cpp").read_text())[1:]
    assert [re.findall(r"void direct_(\w+)", shard) for shard in shards] == [[], ["blend_mode"], ["window"]]


def test_for_model(tmp_path):
    import torch

    class Inner(torch.nn.Module):
        def forward(self, x):
            if x.size(0) > 1:
                x = x.sort()[0].erf_()
            return x

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def forward(self, x):
            return self.inner(x).max(1)[0].flip(0)

    torch.jit.script(Model()).save(str(tmp_path / "model.pt"))
    result = codegen(tmp_path, *OUTPUTS, "--for-model", "model.pt", "--only", "topk", "--report")
    assert registered(tmp_path / "ops.cpp") == ["erf", "max.dim", "sort", "topk"]
    assert result.stdout.startswith("flip: its out variant is auto-generated")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-s", "nowhere"], "nowhere is not a folder"),
        (["-s", "."], "cannot read native/native_functions.yaml"),
        (["-t", "nowhere/test.cc"], "cannot write nowhere/test.cc"),
        (["-t", "."], "cannot write .: it is not a regular file"),
        (["-t", "./ops.cpp"], "ops.cpp is named for two outputs"),
        (["--library", "nowhere/ops.so"], "cannot write nowhere/ops.so"),
        (["--only", "blnd"], "did you mean blend?"),
        (["--only", ","], "--only needs at least one operator"),
        (["--for-model", "ops.cpp"], "cannot load ops.cpp as TorchScript"),
    ],
)
def test_bad_input_exits_2_and_leaves_earlier_output(tmp_path, arguments, message):
    for name in ("ops.cpp", "test.cc"):
        (tmp_path / name).write_text("earlier")
    result = codegen(tmp_path, "-s", SMALL, *OUTPUTS, *arguments)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert message in result.stderr
    assert contents(tmp_path) == {"ops.cpp": b"earlier", "test.cc": b"earlier"}


@pytest.mark.parametrize(("compiler", "code", "message"), [("no-such-c++", 2, "$CXX"), ("false", 1, "exited with 1")])
def test_a_failed_compilation_writes_nothing(tmp_path, monkeypatch, compiler, code, message):
    monkeypatch.setenv("CXX", compiler)
    result = codegen(tmp_path, "-s", SMALL, *OUTPUTS, "--library", "ops.so")
    assert result.returncode == code
    assert message in result.stderr.splitlines()[-1]
    assert contents(tmp_path) == {}
