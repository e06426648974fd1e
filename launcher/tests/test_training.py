"""Scripts written for other launchers, on two gloo ranks."""

import json
import re
import sys

import pytest

# Rank r fits w * 1 to the target 2r + 1, so only averaged gradients give w = 2 * (1 - 0.8 ** 10) on both.
MODEL = """
import torch
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(model, optimizer, rank, backward):
    for _ in range(10):
        optimizer.zero_grad()
        backward(((model(torch.ones(1, 1)) - (2 * rank + 1)) ** 2).sum())
        optimizer.step()
    weight = next(model.parameters())
    print("trained", weight.item(), weight.dtype)
"""
FABRIC = """
from lightning_fabric import Fabric
fabric = Fabric()
if "--launch" in sys.argv:
    fabric.launch()
train(*fabric.setup(model, optimizer), fabric.global_rank, fabric.backward)
fabric.barrier()
"""
TORCHRUN = """
torch.distributed.init_process_group("gloo")
train(torch.nn.parallel.DistributedDataParallel(model), optimizer, torch.distributed.get_rank(), torch.Tensor.backward)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("body", "typed", "dtype"),
    [
        pytest.param(FABRIC, "train.py --accelerator=cpu --strategy=ddp --precision=64", "float64", id="fabric"),
        pytest.param(
            FABRIC, "--fabric-launch train.py --launch", "float32", id="fabric.launch", marks=pytest.mark.slow
        ),
        pytest.param(
            FABRIC.replace("Fabric()", "Fabric(devices=2)"),
            "--standalone train.py --launch",
            "float32",
            id="fabric.launch under torchrun's flags",
            marks=pytest.mark.slow,
        ),
        pytest.param(TORCHRUN, "train.py", "float32", id="torchrun"),
    ],
)
def test_an_unchanged_script_trains(box, body, typed, dtype):
    box.script(MODEL + body)
    result = box.run("--nproc-per-node=2" if "--standalone" in typed else "--devices=2", *typed.split())
    assert result.returncode == 0, result.stderr
    trained = [(float(weight), kind) for weight, kind in re.findall(r"trained (\S+) torch\.(\w+)", result.stdout)]
    assert trained == [(pytest.approx(2 * (1 - 0.8**10), rel=1e-5), dtype)] * 2


def test_a_script_with_data_loader_workers_saves_on_sigterm(box):
    script = box.script("""
        import torch
        batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=1))
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        next(batches)
        mark(f"ready{rank}")
        while not asked:
            next(batches)
        for _ in range(20):  # The rest of its step.
            next(batches)
        mark(f"saved{rank}")
    """)
    launcher = box.start("--devices=2", "--shutdown-timeout=600", script)
    box.marks("ready0", "ready1")
    launcher.terminate()
    result = box.finish(launcher)
    assert (result.returncode, len(list(box.folder.glob("saved?")))) == (143, 2), result.stderr


def test_a_script_that_calls_launch_is_told_the_flag(box):
    result = box.run(box.script(MODEL + FABRIC), "--launch")
    assert result.returncode == 1
    assert "put --fabric-launch before" in result.stderr.splitlines()[-1]


def test_a_rank_that_dies_in_a_collective_is_named_and_not_its_peer(box):
    script = box.script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        if rank == 1:
            wait_for("connected")
            os._exit(42)
        mark("connected")
        dist.barrier()
    """)
    result = box.run("--devices=2", script)
    assert result.returncode == 42, result.stderr
    assert re.search("rank 1 on .* failed first", result.stderr)


@pytest.mark.slow
def test_the_variables_are_those_of_the_real_fabric_run(box, port):
    script = box.script("json.dump(dict(os.environ), open(f'{sys.argv[1]}{rank}', 'w'))")
    flags = ["--accelerator=cpu", "--devices=2", "--strategy=ddp", "--precision=bf16", f"--main_port={port}"]
    fabric = [sys.executable, "-c", "from lightning_fabric.cli import _main; _main()", "run"]
    assert box.run(*flags, script, "theirs", command=fabric).returncode == 0
    assert box.run(*flags, script, "ours").returncode == 0
    theirs, ours = (json.loads((box.folder / name).read_text()) for name in ("theirs1", "ours1"))
    contract = [name for name in theirs if re.match("LT_|TORCHELASTIC_|TORCH_NCCL|MASTER_|.*(RANK|SIZE)$|ROLE", name)]
    assert len(contract) > 20
    differences = {name for name in contract if ours.get(name) != theirs[name]}
    assert differences == {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"}
