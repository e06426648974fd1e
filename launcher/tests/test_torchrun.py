"""torchrun's command lines, run under the real torchrun and under the launcher."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

import treadle_common
import treadle_launcher
from treadle_common.errors import UserError
from treadle_launcher import Options, command_line, make_plan
from treadle_launcher.options import SHARED_FLAGS, TORCHRUN_FLAGS

TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
RECORD = """
    folder = os.environ["RECORDS"]
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/{rank}", "w") as file:
        json.dump({**os.environ, "argv": sys.argv[1:], "name": __name__}, file)
    os.write(1, f"loss {rank}\\nstep {rank}\\n".encode())
    os.write(2, f"warning, {rank}\\n".encode())
"""
# On one node the launcher hosts no store, and it gets a stack from a rank that crashes.
OURS = {"TORCHELASTIC_USE_AGENT_STORE", "PYTHONFAULTHANDLER", "RECORDS"}
# Random, or a name of this machine, unless the line says.
CHOSEN = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def observe(box, name, lines, environment=None):
    """Starts a launcher for each line. Returns the ranks' records, their lines on the console and their log files."""
    command = TORCHRUN if name == "torchrun" else box.command
    environment = {"RECORDS": f"{name}-records", **(environment or {})}
    launchers = [
        box.start(*line.replace("LOGS", f"{name}-logs").split(), command=command, env=environment) for line in lines
    ]
    console = []
    for result in map(box.finish, launchers):
        assert result.returncode == 0, result.stderr
        for stream, text in (("out", result.stdout), ("err", result.stderr)):
            console += [(stream, line) for line in text.splitlines() if re.search(r"(loss|step|warning,) \d$", line)]
    records = {path.name: json.loads(path.read_text()) for path in (box.folder / f"{name}-records").iterdir()}
    for record in records.values():
        record["TORCHELASTIC_ERROR_FILE"] = record["TORCHELASTIC_ERROR_FILE"].split("/")[-3:]
    logs = {
        path.relative_to(launch).as_posix(): sorted(path.read_text().splitlines())
        for launch in box.folder.glob(f"{name}-logs/*")
        for path in launch.rglob("*.log")
    }
    return records, sorted(console), logs


def assert_same(box, lines, free, environment=None):
    box.script(RECORD)
    # The launcher keeps Bazel's runfiles from its ranks, so it is imported from where they point.
    roots = (Path(package.__file__).resolve().parents[1] for package in (treadle_launcher, treadle_common))
    box.environment["PYTHONPATH"] = os.pathsep.join(map(str, roots))
    theirs, *their_output = observe(box, "torchrun", lines, environment)
    ours, *our_output = observe(box, "treadle", lines, environment)
    assert sorted(ours) == sorted(theirs) != []
    for rank in theirs:
        assert set(theirs[rank]) <= set(ours[rank])
        differing = {name for name in ours[rank] if ours[rank][name] != theirs[rank].get(name)}
        assert differing <= OURS | free, [(name, ours[rank][name], theirs[rank].get(name)) for name in differing]
    assert our_output == their_output


@pytest.mark.parametrize(
    ("line", "free"),
    [
        ("--standalone --nproc_per_node=2 train.py 50 --precision bf16 --devices=3 --help -- x", CHOSEN),
        (
            "--nnodes=1 --nproc-per-node 3 --rdzv_id=101 --rdzv_endpoint=localhost:PORT --role trainer --log-dir LOGS "
            "--tee 0:3,2:1 -r 1:2 --local-ranks-filter 0,1 --duplicate-stdout-filters loss,x "
            "--duplicate_stderr_filters g,, train.py --local-rank=${local_rank}",
            set(),
        ),
        slow("--nnodes 1 train.py -- --r=16 -- x", CHOSEN),
        slow("--nproc_per_node=cpu --master_addr 127.0.0.1 --master_port PORT --node_rank=0 -m train a", set()),
        slow("--nnode=1 --nproc_per 2 -t3 --log_dir=LOGS --max_restarts 3 --monitor-interval 5 train.py", CHOSEN),
        slow("--nproc-per-node auto --rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id 7 train.py", CHOSEN),
        slow("--nproc-per-node 2 --redirects 3 --log-dir LOGS --signals-to-handle SIGTERM,SIGUSR1 train.py", CHOSEN),
        slow(f"--standalone --start-method fork --logs-specs default --no-python {sys.executable} train.py", CHOSEN),
    ],
)
def test_one_node_gets_what_torchrun_gives(box, port, line, free):
    assert_same(box, [line.replace("PORT", str(port))], free)


@pytest.mark.slow
def test_torchruns_variables_count_as_its_flags(box):
    environment = {
        "PET_NPROC_PER_NODE": "2",
        "PET_ROLE": "loses",
        "PET_VIRTUAL_LOCAL_RANK": "1",
        "PET_TEE": "1",
        "CUDA_VISIBLE_DEVICES": "5,3",
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${role_name}/${rank}> ",
        "NODE_RANK": "0",
    }
    assert_same(box, ["--role wins --log-dir LOGS train.py --precision 16"], CHOSEN, environment)


@pytest.mark.slow
def test_static_nodes_may_differ_in_size_and_role(box, port):
    nodes = [(2, "trainer"), (1, "reader"), (1, "trainer")]
    lines = [
        f"--nnodes 3 --node-rank {node} --nproc-per-node {ranks} --role {role} --master-port {port} train.py"
        for node, (ranks, role) in enumerate(nodes)
    ]
    assert_same(box, lines, set())


@pytest.mark.slow
def test_c10d_nodes_get_what_torchrun_gives(box, port):
    line = f"--nnodes 2 --nproc_per_node 2 --rdzv_id 9 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{port} train.py"
    assert_same(box, [line] * 2, {"MASTER_PORT"})


@pytest.mark.slow
def test_run_path(box):
    assert_same(box, [f"--run-path --no-python --nproc-per-node 2 {box.folder}/train.py a"], CHOSEN)


def test_every_flag_of_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    actions = [action for action in get_args_parser()._actions if action.option_strings and action.dest != "help"]
    assert {action.dest for action in actions} == {*TORCHRUN_FLAGS, *SHARED_FLAGS}


def test_torchruns_variables_leave_a_line_of_fabrics_alone():
    options, script = command_line.parse(["--devices=2", "train.py", "--precision=16"], {"PET_NNODES": "4"})
    assert (options.is_torchrun, options.precision, script) == (False, "16", ["train.py"])


def test_one_node_never_imports_torch_and_leaves_no_files(box):
    (box.folder / "tmp").mkdir()
    flags = ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:1", "--node-rank=1"]
    result = box.run(*flags, box.script("print(rank)"), env={"PYTHONPROFILEIMPORTTIME": "1", "TMPDIR": "tmp"})
    assert result.stdout == "0\n"
    assert "--node-rank has no effect with --rdzv-backend c10d" in result.stderr
    assert "treadle_launcher.planner" in result.stderr
    assert "torch" not in result.stderr
    assert not list((box.folder / "tmp").iterdir())


def test_a_signal_to_handle_ends_the_job(box):
    script = box.script("signal.signal(signal.SIGUSR1, lambda *_: (mark('saved'), sys.exit())); mark('ready'); idle()")
    launcher = box.start("--signals-to-handle=SIGUSR1", script)
    box.marks("ready")
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.wait(box.patience) == 128 + signal.SIGUSR1
    assert (box.folder / "saved").exists()


def test_a_scheduler_plays_no_part_and_gpus_are_counted(four_gpus):
    srun = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "5", "SLURM_PROCID": "3"}
    plan = make_plan([__file__], Options(nproc_per_node="gpu"), environment=four_gpus | srun)
    assert (plan.num_nodes, plan.world_size, plan.shutdown_timeout) == (1, 4, 30)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--nnodes 2:1", "MIN:MAX"),
        ("--nnodes 2 --standalone", "one node"),
        ("--nnodes 2 --node-rank 2", "out of range"),
        ("--nnodes 2 --master-port 0", "one node only"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:0", "could not know the port"),
        ("--nnodes 2 --num-nodes 3", "disagree"),
        ("--rdzv-endpoint localhost", "HOST:PORT"),
        ("--rdzv-conf timeout", "KEY=VALUE"),
        ("--rdzv-conf join_timeout=soon", "whole number"),
        ("--nproc-per-node 0", "from 1 to 1024"),
        ("--nproc-per-node gpu", "--nproc-per-node gpu: no such device"),
        ("--nproc-per-node 2 --devices 2", "cannot go with --devices"),
        ("--tee 4", "--tee must be"),
        ("--local-ranks-filter all", "must list ranks"),
        ("--duplicate-stderr-filters x --tee 1", "only what is teed"),
        ("--signals-to-handle SIGKILL", "SIGKILL"),
        ("--virtual-local-rank --nproc-per-node 2", "a GPU for each rank"),
        ("--numa-binding node", "--numa-binding is not supported"),
        ("--event-log-handler console", "--event-log-handler is not supported"),
        ("--logs-specs mine", "--logs-specs plugins"),
        ("--rdzv 1", "unknown flag --rdzv"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(line, message):
    def plan():
        options, script = command_line.parse([*line.split(), __file__], {})
        return make_plan(script, options, environment={"CUDA_VISIBLE_DEVICES": ""})

    with pytest.raises(UserError, match=message):
        plan()
