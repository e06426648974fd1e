"""The plugin in real pytest processes: what it costs, its marks, and its lists."""

import tomllib
from pathlib import Path

from treadle_qualify import hardware

H100 = ("NVIDIA H100 SXM", 81559, "9.0")
L4 = ("NVIDIA L4", 23034, "8.9")

MARKED = """
    import pytest
    from treadle_qualify import (
        skip_fp4_pre_blackwell, skip_nvlink_inactive, skip_post_blackwell, skip_pre_ada, skip_pre_blackwell,
        skip_pre_hopper,
    )

    MARKS = {
        "two": [pytest.mark.skip_less_device(2)],
        "two_large": [pytest.mark.skip_less_device(2), pytest.mark.skip_less_device_memory(80000)],
        "three_large": [pytest.mark.skip_less_device(3), pytest.mark.skip_less_device_memory(80000)],
        "exact": [pytest.mark.skip_less_device_memory(81559)],
        "sum": [pytest.mark.skip_less_device_memory(81560)],
        "named": [pytest.mark.skip_device_not_contain(["A100", "H100"])],
        "ranks": [pytest.mark.skip_less_mpi_world_size(3)],
        "ada": [skip_pre_ada], "hopper": [skip_pre_hopper], "blackwell": [skip_pre_blackwell],
        "old": [skip_post_blackwell], "nvlink": [skip_nvlink_inactive],
        "small_host": [pytest.mark.skip_less_host_memory(1)], "huge_host": [pytest.mark.skip_less_host_memory(10**9)],
    }

    @pytest.mark.parametrize("name", [pytest.param(name, marks=marks) for name, marks in MARKS.items()])
    def test(name): pass

    def test_fp4(): skip_fp4_pre_blackwell(True)
"""


def passed(run):
    return {name.removeprefix("test[").rstrip("]") for name, outcome in run.outcomes.items() if outcome == "passed"}


def test_the_wheel_declares_the_entry_point_that_these_tests_install():
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert declared["entry-points"]["pytest11"] == {"treadle_qualify": "treadle_qualify"}


def test_a_project_that_does_not_use_it_pays_nothing(project):
    project.program("nvidia-smi", "open('queried', 'w')")
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--output-dir', '-O')")
    project.write("deep/conftest.py", "def pytest_addoption(parser): parser.addoption('--workspace', default='mine')")
    project.write(
        "deep/test_theirs.py",
        """
        import sys
        def test(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("treadle_qualify")
            assert (pytestconfig.getoption("output_dir"), pytestconfig.getoption("workspace")) == ("theirs", "mine")
            ours = {name for name in sys.modules if name.startswith("treadle")}
            assert ours == {"treadle_qualify" + part for part in ("", ".plugin", ".fixtures", ".marks", ".options")}
            assert not {"torch", "numpy", "rouge_score", "matplotlib", "jinja2", "absl", "tqdm"} & set(sys.modules)
        """,
    )
    before = set(project.folder.rglob("*"))
    run = project.python("-B", "-m", "pytest", "--output-dir=theirs", "-W", "error")
    assert run.returncode == 0, run.stdout + run.stderr
    assert set(project.folder.rglob("*")) == before


def test_a_conftest_may_name_it_although_it_is_installed(project):
    project.write("conftest.py", "pytest_plugins = ['treadle_qualify']")
    project.write("test_a.py", "def test(llm_datasets_root): assert llm_datasets_root.endswith('my project/my data')")
    for variables in ({}, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}):
        run = project.python("-m", "pytest", "--datasets-root", "my data", "-O", "out", **variables)
        assert run.returncode == 0, run.stdout + run.stderr
    assert (project.folder / "out/results.xml").exists()
    assert "--require-hardware" in project.python("-m", "pytest", "--help").stdout


def test_it_may_be_loaded_during_collection(project):
    project.write("deep/conftest.py", (Path(__file__).parents[1] / "conftest.py").read_text())
    project.write("deep/test_a.py", "from treadle_qualify import skip_pre_ada\n@skip_pre_ada\ndef test(): pass")
    run = project.pytest(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert run.outcomes["test"].startswith("skipped: needs SM 89"), run.stdout


def test_marks_on_a_machine_with_gpus(project):
    project.gpus(H100, H100, L4)
    project.write("test_a.py", MARKED)
    run = project.pytest()
    assert passed(run) == {
        "two",
        "two_large",
        "exact",
        "named",
        "ranks",
        "ada",
        "hopper",
        "old",
        "nvlink",
        "small_host",
    }
    assert run.outcomes["test[three_large]"] == (
        "skipped: needs 3 devices of 80,000 MiB; found 2 x NVIDIA H100 SXM (81,559 MiB, SM 90), "
        "1 x NVIDIA L4 (23,034 MiB, SM 89) (ASCEND_RT_VISIBLE_DEVICES='')"
    )
    run = project.pytest(CUDA_VISIBLE_DEVICES="2")
    assert passed(run) == {"ada", "old", "small_host"}
    assert "found 1 x NVIDIA L4 (23,034 MiB, SM 89) (CUDA_VISIBLE_DEVICES='2'" in run.outcomes["test[two]"]


def test_marks_on_a_machine_with_none(project):
    project.write("test_a.py", MARKED)
    run = project.pytest("-rs")
    assert (run.returncode, passed(run)) == (0, {"old", "small_host"})
    assert "test_a.py:24: needs SM 100 or later; found 0 CUDA or Ascend devices" in run.stdout
    assert run.outcomes["test[huge_host]"].startswith("skipped: needs 1,000,000,000 MiB of host memory; found ")
    strict = project.pytest("--require-hardware")
    assert (strict.returncode, passed(strict)) == (1, passed(run))
    assert not any(outcome.startswith("skipped") for outcome in strict.outcomes.values())


def test_require_hardware_fails_a_run_that_checked_nothing(project):
    project.write(
        "test_a.py",
        """
        import pytest
        from treadle_qualify import unmet

        @pytest.mark.skip_less_device(8)
        @pytest.mark.skip(reason="waived")
        def test_waived(): pass

        @pytest.mark.xfail
        def test_excused(): unmet("a tape drive", "none")
        """,
    )
    run = project.pytest("-k", "waived", TREADLE_REQUIRE_HARDWARE="1")
    assert (run.returncode, run.outcomes) == (1, {"test_waived": "skipped: waived"})
    assert "no test passed" in run.stdout
    run = project.pytest("-k", "excused", "--require-hardware")
    assert run.outcomes == {"test_excused": "failure: needs a tape drive; found none (--require-hardware)"}


def test_require_hardware_covers_the_repositorys_own_marks(project):
    project.write("conftest.py", (Path(__file__).parents[2] / "conftest.py").read_text())
    project.write("site/torch.py", "class cuda: device_count = lambda: 0")
    project.write("site/torch_npu.py", "class npu: device_count = lambda: 0")
    project.write("test_a.py", "import pytest\ndef test_cpu(): pass\n@pytest.mark.gpu\ndef test_gpu(): pass")
    marks = ("-o", "markers=cpu\ngpu")
    assert project.pytest(*marks).outcomes["test_gpu"] == "skipped: needs an NVIDIA GPU; found 0 GPUs and 0 NPUs"
    for run in (
        project.pytest(*marks, "--require-hardware"),
        project.pytest(*marks, "-p", "no:treadle_qualify", TREADLE_REQUIRE_HARDWARE="1"),
    ):
        assert (run.returncode, passed(run)) == (1, {"test_cpu"})
        assert "needs an NVIDIA GPU" in run.outcomes["test_gpu"]


def test_unreported_memory_is_not_enough_memory(project, monkeypatch):
    project.gpus(("NVIDIA GB10", "[N/A]", "12.1"))
    monkeypatch.setenv("PATH", project.environment["PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert hardware.visible_devices() == (hardware.Device("NVIDIA GB10", None, 121, "GPU-0abc"),)


def test_ascend_devices(project, monkeypatch):
    for number in range(3):
        project.write(f"dev/davinci{number}", "")
    project.program(
        "npu-smi",
        """
        if sys.argv[2] == "-m":
            print("\\tNPU ID    Chip ID    Chip Logic ID    Chip Name")
            for logical, card in enumerate((4, 5, 7)):
                print(f"\\t{card}    0    {logical}    Ascend 910B{card}\\n\\t{card}    1    -    Mcu")
        else:
            print(f"\\tDDR Capacity(MB)   : 0\\n\\tHBM Capacity(MB)   : {8192 * int(sys.argv[5])}")
        """,
    )
    monkeypatch.setenv("PATH", project.environment["PATH"])
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0,2")
    expected = (hardware.Device("Ascend 910B4", 32768), hardware.Device("Ascend 910B7", 57344))
    assert hardware.visible_devices(project.folder) == expected
