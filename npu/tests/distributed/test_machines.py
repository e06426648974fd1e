"""The commands of docs/machines.md on two hosts, and what happens when one is lost."""

import contextlib
import json
import re
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest

from npu.tests import tiny
from npu.tests.distributed.hosts import NAMES, Hosts, family, signal_all
from npu.tests.server.served import PATIENCE, until
from treadle import LLM, Sampling

PAGE = (Path(__file__).parents[3] / "docs/machines.md").read_text()
GENERATE, SERVE = re.findall(r"```sh\n(treadle-run .*?)\n```", PAGE, re.DOTALL)
EXACT = " --threads 1 --quant none --dtype float32"
SILENCE = "--heartbeat-timeout 10"
LONG = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True}
CLIENT = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", 8000)
connection.request("POST", "/v1/completions", sys.argv[1])
print("sent", flush=True)
print((response := connection.getresponse()).status, flush=True)
for line in response:
    print(line.decode(), end="", flush=True)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=100_000)


@pytest.fixture(scope="module")
def expected(model):
    llm = LLM(model, quant="none", dtype="float32", threads=1)
    return llm.generate("One", Sampling(max_new_tokens=8, temperature=0))[0].token_ids


@pytest.fixture
def hosts(tmp_path):
    with contextlib.ExitStack() as resources:
        yield Hosts(tmp_path, resources)


def launch(hosts, model, command, launcher_flags="", **variables):
    script = command.replace("treadle-run", f"exec treadle-run {launcher_flags}")
    return [hosts.start(node, script, M=str(model), NODE=str(node), **variables) for node in range(2)]


def serve(hosts, model, launcher_flags=""):
    nodes = launch(hosts, model, SERVE + EXACT, launcher_flags)
    until(lambda: "serving " in nodes[0].log.read_text() or nodes[0].poll() is not None)
    assert nodes[0].poll() is None, nodes[0].log.read_text()
    return nodes


def ask(hosts, **body):
    client = hosts.start(0, shlex.join([sys.executable, "-c", CLIENT, json.dumps(body)]))
    assert client.stdout.readline() == "sent\n"
    return client


def finish(node):
    """The exit code, and the last line of stderr."""
    node.communicate(timeout=PATIENCE)
    return node.returncode, node.log.read_text().splitlines()[-1]


def lose(hosts, nodes, victim, how):
    everyone = family(nodes[victim])
    if how == "is cut off":
        hosts.run(victim, "ip link set wire down")
    elif how == "has a rank that hangs":
        signal_all([each for each in everyone if each.environ().get("RANK") == str(victim)], signal.SIGSTOP)
    else:
        signal_all(everyone, signal.SIGSTOP)  # First, so that none has time to take leave.
        signal_all(everyone * (how == "dies"), signal.SIGKILL)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_generate(hosts, model, expected, ranks):
    plan = f" --set parallel_config.world_size={2 * ranks} --set parallel_config.attn_tp_size={ranks}"
    nodes = launch(hosts, model, GENERATE + EXACT + plan + " --json --max-new-tokens 8", f"--devices {ranks}")
    outputs = [node.communicate(timeout=PATIENCE)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], [node.log.read_text() for node in nodes]
    assert (json.loads(outputs[0])["token_ids"], outputs[1]) == (expected, "")


@pytest.mark.slow
def test_gloo_and_shared_memory_give_the_same_bits(hosts, tmp_path):
    model = tiny.write_model(tmp_path / "model", num_attention_heads=8)
    plan = [f"{kind}_tp_size=4" for kind in ("attn", "dense", "embed", "lmhead")] + ["world_size=4", "pp_size=1"]
    flags = " --threads 1 --json --logprobs 3 --max-new-tokens 8"
    command = GENERATE + flags + "".join(f" --set parallel_config.{each}" for each in plan)
    apart, _ = (node.communicate(timeout=PATIENCE)[0] for node in launch(hosts, model, command, "--devices 2"))
    alone = hosts.start(0, command[command.index("treadle generate") :], M=str(model))
    assert json.loads(alone.communicate(timeout=PATIENCE)[0])["logprobs"] == json.loads(apart)["logprobs"]


@pytest.mark.slow
def test_serve_answers_and_stops(hosts, model, expected):
    nodes = serve(hosts, model)
    status, reply = ask(hosts, prompt="One", max_tokens=8, temperature=0, return_token_ids=True).stdout.readlines()
    assert (status, json.loads(reply)["choices"][0]["token_ids"]) == ("200\n", expected)
    nodes[0].terminate()
    assert [finish(node)[0] for node in nodes] == [128 + signal.SIGTERM] * 2


@pytest.mark.slow
@pytest.mark.parametrize("how", ["dies", "hangs", "is cut off", "has a rank that hangs"])
def test_a_lost_host_fails_open_requests_and_is_named(hosts, model, how):
    nodes = serve(hosts, model, SILENCE)
    whole, stream = ask(hosts, **LONG), ask(hosts, **LONG, stream=True)
    assert (stream.stdout.readline(), stream.stdout.readline()[:7]) == ("200\n", "data: {")
    survivors = family(nodes[0])
    lose(hosts, nodes, 1, how)
    assert (
        json.loads(stream.stdout.read().strip().rpartition("data: ")[2])["error"]["message"] == "the engine has failed"
    )
    assert whole.stdout.readline() == "503\n"
    code, last_line = finish(nodes[0])
    assert (code, f" 1 on {NAMES[1]}: no heartbeat" in last_line) == (1, True), nodes[0].log.read_text()
    assert not psutil.wait_procs(survivors[1:], PATIENCE)[1]
    if how == "is cut off":
        code, last_line = finish(nodes[1])
        assert (code, f"lost node 0 on {NAMES[0]}" in last_line) == (1, True), nodes[1].log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "how"), [(0, "dies"), (0, "hangs"), (0, "has a rank that hangs"), (1, "is cut off")]
)
def test_a_lost_host_ends_generate_and_is_named(hosts, model, victim, how):
    nodes = launch(hosts, model, GENERATE + EXACT + " --ignore-eos --max-new-tokens 90000", SILENCE)
    assert nodes[0].stdout.read(1)
    lose(hosts, nodes, victim, how)
    code, last_line = finish(nodes[1 - victim])
    assert (code, f" {victim} on {NAMES[victim]}" in last_line) == (1, True), nodes[1 - victim].log.read_text()


@pytest.mark.slow
def test_an_idle_server_ends_when_a_rank_hangs(hosts, model):
    nodes = serve(hosts, model, SILENCE)
    lose(hosts, nodes, 1, "has a rank that hangs")
    for code, last_line in map(finish, nodes):
        assert (code, f"rank 1 on {NAMES[1]}: no heartbeat" in last_line) == (1, True), last_line
