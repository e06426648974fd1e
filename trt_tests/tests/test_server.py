"""The server driver and the command, on a stand-in with faults. The suites run the driver on `treadle serve`."""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import scipy.stats

from treadle_common.errors import TreadleError
from treadle_qualify import OpenAIServer, Task, cli, gates
from treadle_qualify.drivers.http_client import Client, Unavailable


def serve(fault="none", port="{port}"):
    return [sys.executable, "-I", str(Path(__file__).absolute().with_name("stand_in_server.py")), str(port), fault]


def server_is_gone():
    return not psutil.pid_exists(int(Path("server.pid").read_text()))


@pytest.fixture(autouse=True)
def _in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.folder)


@pytest.fixture
def running(project):
    started = []

    def start(fault):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        started.append(subprocess.Popen(serve(fault, port)))

        def listening():
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        project.until(listening)
        return f"http://127.0.0.1:{port}"

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `treadle-qualify` in this process, and returns its exit code and all that it printed."""
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["treadle-qualify", *arguments])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("chat", [False, True])
def test_a_server_that_is_started_and_stopped(qualify, chat):
    server = OpenAIServer(command=serve())
    checks = [gates.Rouge(), gates.WrongArticle(), gates.Agreement(1), gates.Perplexity()]
    result = qualify(server, checks, reference=server, task=Task(chat=chat))
    assert result.engine.measurement.perplexity == pytest.approx(4)
    assert result.engine.measurement.tokens_per_second > 0
    assert server_is_gone()


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("dies", "status 9|no answer"),
        ("shapeless", "OpenAI's shape"),
        ("no echo", "no log-prob"),
        ("nan", "nan is not"),
        ("zeros", "needs a perplexity above 1"),
    ],
)
def test_a_faulty_server_fails(qualify, fault, error):
    with pytest.raises(pytest.fail.Exception, match=error):
        qualify(OpenAIServer(command=serve(fault)), [gates.Perplexity(most=5)])
    assert server_is_gone()


def test_divergence_of_one_server_from_another(running, command):
    reference = ["--reference-url", running("none"), "--samples=12"]
    code, said = command("--url", url := running("skewed"), *reference, "--max-kl=0.1")
    assert (code, "FAIL  KL divergence" in said) == (1, True)
    report = json.loads(Path("qualify-report/report.json").read_text())
    assert report["engine"]["kl_divergence"] == pytest.approx(scipy.stats.entropy([0.5, 0.5], [0.25, 0.75]))
    assert "perplexity" not in [stage["name"] for stage in report["stages"]]
    assert command("--url", url, *reference, "--max-kl=0.2")[0] == 0


@pytest.mark.parametrize(("fault", "error"), [("no echo", "no top log-prob"), ("zeros", "nan is not a valid")])
def test_a_server_without_a_distribution_fails(qualify, fault, error):
    engine, reference = (OpenAIServer(command=serve(each)) for each in (fault, "none"))
    with pytest.raises(pytest.fail.Exception, match=error):
        qualify(engine, [gates.KLDivergence()], reference=reference, task=Task(samples=2))


def test_both_servers_are_warm_when_they_are_timed(qualify):
    server = OpenAIServer(command=serve(), concurrency=1)
    qualify(server, [gates.Rouge()], reference=server, task=Task(samples=2))
    prompts = Path("prompts.log").read_text().splitlines()
    assert (len(prompts), prompts[1:3]) == (6, prompts[4:])
    assert prompts[3] not in prompts[4:], "the server could cache the warm-up for a timed request"


def test_a_reference_that_counts_only_some_tokens_has_no_speed(qualify):
    engine, reference = OpenAIServer(command=serve()), OpenAIServer(command=serve("some usage"))
    with pytest.raises(pytest.fail.Exception, match="the reference gave no figure"):
        qualify(engine, [gates.Speed(0.001)], reference=reference)


def test_a_server_that_does_not_come_up(qualify):
    for script, timeout, error in [
        ("exit('no GPU')", 180, "status 1\nno GPU"),
        ("import time; time.sleep(600)", 0.2, "not ready"),
    ]:
        server = OpenAIServer(command=[sys.executable, "-c", script, "{port}"])
        assert error in qualify(server, [gates.Rouge()], task=Task(timeout=timeout), check=False).error


def test_a_reply_that_never_ends_meets_the_time_limit(running):
    with pytest.raises(TreadleError, match="3 requests were unanswered") as failure:
        Client(running("drips"), None).send("/completions", [{"model": "lead", "prompt": "a"}] * 3, 0.3, 2)
    assert not isinstance(failure.value, Unavailable)


def test_the_key_is_sent_and_is_never_shown(running, command):
    url = running("locked")
    assert command("--url", url, "--api-key=sesame")[0] == 0
    code, said = command("--url", url, "--api-key=hunter2")
    assert (code, "answered 401" in said) == (1, True)
    assert "hunter2" not in said + "".join(report.read_text() for report in Path("qualify-report").glob("report.*"))


def test_the_command_fails_a_constant_answer(running, command):
    code, said = command(
        "--server-command", shlex.join(serve("constant")), "--reference-url", running("none"), "--output-dir", "a b"
    )
    verdicts = {gate["gate"]: gate["passed"] for gate in json.loads(Path("a b/report.json").read_text())["gates"]}
    assert verdicts == {"sampling run": True, "ROUGE-1": True, "wrong article": False, "paired ROUGE-1": False}
    assert (code, "FAIL  wrong article" in said) == (1, True)


def test_a_cancelled_command_leaves_a_report_and_no_server(project):
    arguments = [sys.executable, "-m", "treadle_qualify.cli", "--server-command", shlex.join(serve("drips"))]
    with subprocess.Popen(arguments, env=project.environment) as process:
        project.until(Path("asked").exists)
        process.terminate()
    assert (process.returncode, server_is_gone()) == (143, True)
    assert json.loads(Path("qualify-report/report.json").read_text())["passed"] is False


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "give --model"),
        ("--model . --rouge1 0.15", "from 0 to 100"),
        ("--model ./no/such/folder", "there is no folder ./no/such/folder"),
        ("--model ./absent", "there is no folder ./absent"),
        ("--model pytest.ini", "pytest.ini is a file"),
        ("--server-command 'absent {port}' --threads 2 --reference-model ./absent", "there is no folder ./absent"),
        ("--server-command 'absent {port}' --threads 2", "unless it is for a --reference-model"),
        ("--server-command 'absent {port}' --max-kl 0.1", "has no reference"),
        ("--model bin", "has no config.json"),
        ("--model . --datasets-root nowhere", "cannot read nowhere"),
        ("--model . --no-reference --min-speed-ratio 2", "has no reference"),
        ("--model . --output-dir pytest.ini", "cannot write"),
        ("--model . --trtllm-example bin", "convert_checkpoint.py does not exist"),
        ("--model . --trtllm-example bin --quant int4", "--quant int4 does not go with"),
        ("--model . --trtllm-example bin --reference-model . --min-speed-ratio 2", "does not go with TensorRT-LLM"),
        ("--url 127.0.0.1", "looks like"),
        ("--server-command serve", "{port}"),
        ("--server-command 'absent {port}'", "cannot start absent"),
        ("--server-command 'absent {port}' --tp 2", "--tp does not go with a server"),
    ],
)
def test_a_mistake_gets_one_line(command, arguments, complaint):
    code, said = command(*shlex.split(arguments))
    assert (code, complaint in said.splitlines()[-1], "Traceback" in said) == (2, True, False)
