import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from treadle_common.errors import UserError
from treadle_launcher import consolidate

FABRIC = (sys.executable, "-c", "from lightning_fabric.cli import _main; _main()")
# Fabric refuses FSDP on the CPU, so this writes its format as its strategies do: shards, and the rest in meta.pt.
SAVE = """
    import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(3, 5), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id="step.ckpt")
    whole = {name: value.full_tensor() for name, value in model.state_dict().items()}
    if rank == 0:
        torch.save({"step": 7}, "step.ckpt/meta.pt")
        torch.save(whole, "whole.pt")
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture
def checkpoint(tmp_path):
    dcp.save({"model": {"weight": torch.arange(6.0)}}, checkpoint_id=tmp_path / "saved", no_dist=True)
    return tmp_path / "saved"


@pytest.mark.slow
def test_two_ranks_shards_become_the_file_that_fabric_writes(box):
    saved = box.run("--nproc-per-node=2", box.script(SAVE))
    assert saved.returncode == 0, saved.stderr
    assert len(list(box.folder.glob("step.ckpt/*.distcp"))) == 2
    assert box.run("consolidate", "step.ckpt", command=FABRIC).returncode == 0
    written = box.folder / "step.ckpt.consolidated"
    theirs = torch.load(written)
    written.unlink()
    assert box.run("consolidate", "step.ckpt/").stdout == f"{written}\n"
    ours = torch.load(written)
    for checkpoint in (ours, theirs):
        checkpoint["groups"] = repr(checkpoint["optimizer"].pop("param_groups"))
    assert ours.pop("groups") == theirs.pop("groups")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    torch.testing.assert_close(ours["model"], torch.load(box.folder / "whole.pt"), rtol=0, atol=0)
    assert ours["step"] == 7


def test_the_same_as_fabrics_reader(checkpoint, tmp_path):
    from lightning_fabric.utilities.load import _load_distributed_checkpoint

    torch.save({"step": 7}, checkpoint / "meta.pt")
    consolidate.run([str(checkpoint), "--output_file", str(tmp_path / "one.pt")])
    torch.testing.assert_close(torch.load(tmp_path / "one.pt"), _load_distributed_checkpoint(checkpoint))


def test_a_checkpoint_that_fabric_did_not_write(checkpoint):
    consolidate.run([str(checkpoint)])
    assert torch.load(f"{checkpoint}.consolidated")["model"]["weight"].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda folder: (folder / ".metadata").unlink(), "has no .metadata"),
        (lambda folder: (folder / ".metadata").write_text("text"), "cannot read the checkpoint"),
        (lambda folder: (folder / "__0_0.distcp").unlink(), "cannot read the checkpoint.*__0_0.distcp"),
        (lambda folder: (folder / "__0_0.distcp").write_text("cut"), "cannot read the checkpoint"),
        (lambda folder: folder.with_suffix(".consolidated").touch(), "exists already"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(checkpoint, tmp_path, damage, message):
    damage(checkpoint)
    before = {path: path.stat().st_size for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match=message):
        consolidate.run([str(checkpoint)])
    assert {path: path.stat().st_size for path in tmp_path.iterdir()} == before
