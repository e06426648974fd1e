"""No command outlives its call or its harness, and a conversion is reused only when it is the same one."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import psutil
import pytest

from treadle_common.errors import TreadleError, UserError
from treadle_qualify import Task, cache, call, check_call, check_output, gates, processes, unmet, venv_mpi_check_output
from treadle_qualify.drivers import launch
from treadle_qualify.upstream.venv import Venv

# Leaves a worker that has a session of its own and no parent, as MPI's do, and then sleeps or exits.
ESCAPING = """
import os, signal, sys, time
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    if "stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with open("pid.partial", "w") as file:
        file.write(str(os.getpid()))
    os.rename("pid.partial", "worker.pid")
    time.sleep(600)
while not os.path.exists("worker.pid"):
    time.sleep(0.01)
time.sleep(600 if "hang" in sys.argv else 0)
"""


def worker_is_gone(folder):
    return not psutil.pid_exists(int((folder / "worker.pid").read_text()))


@pytest.fixture
def quick_grace(monkeypatch):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0.1)


@pytest.mark.parametrize("worker", ["polite", "stubborn"])
def test_a_command_that_succeeds_leaves_no_worker(tmp_path, worker, quick_grace):
    assert check_call([sys.executable, "-c", ESCAPING, worker], cwd=tmp_path) == 0
    assert worker_is_gone(tmp_path)


def test_workers_are_asked_to_stop_before_they_are_killed(project, monkeypatch):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", project.patience)
    script = "trap 'echo > asked; exit' TERM; echo > ready; while :; do sleep 0.05; done"
    with processes.started(["sh", "-c", script], os.environ, project.folder, (0, 1, 2)):
        project.until((project.folder / "ready").exists)
    assert (project.folder / "asked").exists()


def test_a_timeout_leaves_no_worker(tmp_path, quick_grace):
    seconds = 0.5
    while not (tmp_path / "worker.pid").exists():  # On a loaded machine, the first limits may pass before it starts.
        with pytest.raises(subprocess.TimeoutExpired):
            check_call(
                [sys.executable, "-c", ESCAPING, "hang", "stubborn"], cwd=tmp_path, timeout=(seconds := seconds * 2)
            )
    assert worker_is_gone(tmp_path)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_harness_that_is_stopped_leaves_no_worker(project, stop):
    harness = (
        "import signal, sys, treadle_qualify; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "treadle_qualify.check_call([sys.executable, *sys.argv[1:]])"
    )
    command = [sys.executable, "-c", harness, "-c", ESCAPING, "hang"]
    with subprocess.Popen(command, cwd=project.folder, env=project.environment) as process:
        project.until((project.folder / "worker.pid").exists)
        process.send_signal(stop)
    project.until(lambda: worker_is_gone(project.folder))


def test_ranks_under_a_real_mpirun(project):
    if not launch.find_mpirun():
        unmet("Open MPI's mpirun", "none on PATH or in MPIRUN")
    script = project.write("a script.py", "import os, sys; print(os.environ['OMPI_COMM_WORLD_RANK'], sys.argv[1:])")
    venv = Venv(str(project.folder))
    output = venv_mpi_check_output(venv, [*launch.mpirun(2), "--oversubscribe"], [script.name, "a b; $c"], timeout=180)
    assert sorted(output.splitlines()) == ["0 ['a b; $c']", "1 ['a b; $c']"]


def test_the_calls_behave_as_subprocess_does(project):
    assert call("exit 3", shell=True) == 3
    assert check_output(
        'echo "$WORD" >&2; pwd', shell=True, cwd=project.folder, env={"WORD": "é"}, stderr=subprocess.STDOUT
    ) == (f"é\n{project.folder.resolve()}\n")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        check_output(["sh", "-c", "echo partial; exit 7"])
    assert (failure.value.returncode, failure.value.output) == (7, "partial\n")
    for folder in (None, project.folder):
        with pytest.raises(FileNotFoundError):
            check_call(["no such program"], cwd=folder)
    with pytest.raises(TypeError, match="timout"):
        check_call(["true"], timout=1)


def test_the_venv_runs_source_and_cannot_bypass_an_accuracy_check(project):
    venv = Venv(str(project.folder))
    assert venv.run_output("\n    print(6 * 7)\n") == "42"
    probe = ["-c", "import os; print(__debug__, os.environ.get('INTEGRATION_TEST'))"]
    variables = {"INTEGRATION_TEST": "1", "PYTHONOPTIMIZE": "1"}
    assert venv.run_cmd(probe, check_output, variables) == "False 1\n"
    assert venv.run_cmd([*probe, "--check_accuracy"], check_output, variables) == "True None\n"


@pytest.mark.parametrize(
    "command",
    [
        ["serve", "--api-key", "hunter2", "--max-new-tokens=5"],
        ["serve", "--hf_token=hunter2 and hunter2's", "--max-new-tokens=5"],
        ["serve", "--password", "a hunter2's", "--max-new-tokens=5"],
        'HF_TOKEN="a hunter2" serve --max-new-tokens=5',
    ],
)
def test_secrets_stay_out_of_logs(command):
    assert "hunter2" not in processes.shown(command)
    assert processes.shown(command).endswith(" --max-new-tokens=5")


@dataclass
class OneCommand:
    script: str

    def run(self, job):
        with job.stage("build"):
            job.call([sys.executable, "-c", self.script], mistake_status=2)


def test_a_drivers_command_has_a_time_limit(qualify):
    result = qualify(OneCommand("import time; time.sleep(600)"), [gates.Rouge()], task=Task(timeout=0.2), check=False)
    assert (result.passed, result.stages[0].error) == (False, "stopped at the time limit of 0.2 s")


def test_a_failed_command_fails_the_test_with_its_last_words(qualify):
    with pytest.raises(pytest.fail.Exception, match=r"build: exit status 1\s+out of memory"):
        qualify(OneCommand("raise SystemExit('out of ' + 'memory')"), [gates.Rouge()])


@pytest.mark.parametrize("cause", ["no such key\nDid you mean dtype?", "a.json: parse error: line 1"])
def test_a_mistake_is_passed_on_whole(qualify, cause):
    said = f"Loading\ntool: error: {cause}\n"
    with pytest.raises(UserError) as mistake:
        qualify(OneCommand(f"import sys; print({said!r}, file=sys.stderr); sys.exit(2)"), [gates.Rouge()])
    assert str(mistake.value) == cause


class TestCache:
    @pytest.fixture
    def convert(self, project):
        self.weights = project.write("model/shards/weights.bin", "1234")

        def copy(output):
            output.mkdir()
            (output / "rank0").write_text(self.weights.read_text())

        def convert(settings="int8", make=copy, model="model"):
            return cache.produce(project.folder / "cache", [project.folder / model], settings, make)

        return convert

    def test_the_same_content_is_reused_under_any_name(self, convert, project):
        folder, reused = convert()
        (project.folder / "model").rename(project.folder / "moved")
        assert (reused, convert(model="moved")) == (False, (folder, True))

    def test_other_options_are_not(self, convert):
        assert [convert(settings)[1] for settings in ("int8", "none", "int8")] == [False, False, True]

    def test_other_weights_with_the_same_name_size_and_time_are_not(self, convert):
        convert()
        before = self.weights.stat()
        self.weights.write_text("1235")
        os.utime(self.weights, ns=(before.st_atime_ns, before.st_mtime_ns))
        folder, reused = convert()
        assert (reused, (folder / "rank0").read_text()) == (False, "1235")

    def test_damaged_output_is_not(self, convert):
        (convert()[0] / "rank0").write_text("0000")
        folder, reused = convert()
        assert (reused, (folder / "rank0").read_text()) == (False, "1234")

    def test_unfinished_output_is_not(self, convert):
        def interrupted(output):
            output.mkdir()
            (output / "half").touch()
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            convert(make=interrupted)
        with pytest.raises(TreadleError, match="wrote nothing"):
            convert(make=lambda output: None)
        folder, reused = convert()
        assert (reused, os.listdir(folder)) == (False, ["rank0"])
