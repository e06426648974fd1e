"""Launchers that meet by torch's c10d rendezvous on loopback, and come and go."""

import base64
import pickle
import signal

import psutil
import pytest

# Each world marks its size and its restart count. `go` ends the job.
WORLD = """
    size, restarts = os.environ["WORLD_SIZE"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    mark(f"{sys.argv[1]}-of-{size}", restarts)
    wait_for("go")
    print("finished as one of", size)
"""
TRAINING = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    while True:
        votes = torch.tensor([1, os.path.exists("go")])
        dist.all_reduce(votes)
        mark(f"{sys.argv[1]}-of-{votes[0]}", os.environ["TORCHELASTIC_RESTART_COUNT"])
        if votes[1]:
            break
        time.sleep(0.05)
    print("finished as one of", votes[0].item())
    dist.destroy_process_group()
"""


@pytest.fixture
def node(box, port):
    def start(name, *flags, nnodes="1:2", conf=""):
        conf = f"is_host={name == 'host'},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=4,{conf}"
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job", f"--rdzv-conf={conf}"]
        return box.start("--nnodes", nnodes, *meeting, *flags, "train.py", name)

    return start


@pytest.mark.parametrize(
    ("script", "number"),
    [
        pytest.param(WORLD, signal.SIGKILL, id="killed"),
        pytest.param(TRAINING, signal.SIGKILL, id="killed-in-training", marks=pytest.mark.slow),
        pytest.param(TRAINING, signal.SIGTERM, id="preempted-in-training", marks=pytest.mark.slow),
        pytest.param(WORLD, signal.SIGSTOP, id="silent", marks=pytest.mark.slow),
    ],
)
def test_a_node_joins_and_is_lost(box, node, script, number):
    box.script(script)
    flags = ["--heartbeat-timeout=5"] if number == signal.SIGSTOP else []
    host = node("host", *flags)
    box.marks("host-of-1")
    guest = node("guest", *flags)
    box.marks("host-of-2", "guest-of-2")
    (box.folder / "host-of-1").unlink()
    family = psutil.Process(guest.pid).children(recursive=True)
    guest.send_signal(number)
    for process in family if number == signal.SIGSTOP else []:
        process.suspend()
    try:
        assert box.marks("host-of-1") == [0]
    finally:
        for process in family if number == signal.SIGSTOP else []:
            process.kill()
    box.mark("go")
    result = box.finish(host)
    assert (result.returncode, result.stdout) == (0, "finished as one of 1\n"), result.stderr
    assert "another node is joining; the ranks start again" in result.stderr
    assert result.stderr.count("the ranks start again") == 2


@pytest.mark.slow
def test_a_failure_counts_on_all_nodes_and_for_those_that_come_later(box, node):
    box.script("""
        restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
        mark(f"{sys.argv[1]}-at-{restarts}")
        if restarts == "0":
            sys.exit(3)
        wait_for("guest-at-1")
        sys.exit(42) if sys.argv[1] == "guest" else idle()
    """)
    host = node("host", "--max-restarts=1")
    box.marks("host-at-1")
    results = [box.finish(each) for each in (node("guest", "--max-restarts=1"), host)]
    assert [result.returncode for result in results] == [42, 42]
    assert sorted(path.name for path in box.folder.glob("*-at-?")) == ["guest-at-1", "host-at-0", "host-at-1"]


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [0, 1])
def test_below_the_minimum_it_takes_a_restart_to_wait_for_another_node(box, node, restarts):
    box.script(WORLD)
    host, guest = (node(name, "--max-restarts", restarts, nnodes="2") for name in ("host", "guest"))
    box.marks("host-of-2", "guest-of-2")
    guest.kill()
    if restarts:
        node("spare", "--max-restarts", restarts, nnodes="2")
        assert box.marks("spare-of-2") == [1]
        box.mark("go")
    result = box.finish(host)
    assert result.returncode == 1 - restarts
    assert "lost node" in result.stderr


@pytest.mark.slow
def test_a_spare_node_waits_and_ends_with_the_job(box, node, port):
    from torch.distributed import TCPStore

    box.script(WORLD)
    launchers = [node(name) for name in ("host", "guest")]
    box.marks("host-of-2", "guest-of-2")
    spare, store = node("spare"), TCPStore("127.0.0.1", port)
    box.until(lambda: pickle.loads(base64.b64decode(store.get("torch.rendezvous.job"))).redundancy_list)
    box.mark("go")
    assert [launcher.wait(box.patience) for launcher in launchers] == [0, 0]
    result = box.finish(spare)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


@pytest.mark.slow
def test_the_job_ends_with_the_host_of_the_rendezvous(box, node):
    box.script(WORLD)
    host, guest = node("host"), node("guest")
    box.marks("host-of-2", "guest-of-2")
    host.kill()
    result = box.finish(guest)
    assert result.returncode == 1
    assert "cannot use torch's store at 127.0.0.1" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_waiting_for_the_minimum_has_a_limit_and_heeds_ctrl_c(box, node):
    box.script(WORLD)
    result = box.finish(node("host", nnodes="2:3", conf="join_timeout=1"))
    assert result.returncode == 1
    assert "fewer than 2 nodes came in 1 s" in result.stderr
    launcher = node("host", nnodes="2:3")
    assert "waiting for the rendezvous 'job'" in launcher.stderr.readline()
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(box.patience) == 130


@pytest.mark.slow
def test_an_unknown_backend_is_refused(box):
    result = box.run("--nnodes=1:2", "--rdzv-backend=c11d", box.script(WORLD))
    assert result.returncode == 2
    assert "'c11d' is not registered" in result.stderr
