"""The launcher on real GPUs, with NCCL."""

import os

import pytest

VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(16))))


@pytest.mark.gpu
def test_each_gpu_gets_a_rank(box):
    import torch

    script = box.script("""
        import torch, torch.distributed as dist
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        total = torch.tensor(rank + 1, device="cuda")
        dist.all_reduce(total)
        print("sum", total.item())
        dist.destroy_process_group()
    """)
    count = torch.cuda.device_count()
    environment = os.environ | box.environment | {"CUDA_VISIBLE_DEVICES": ",".join(VISIBLE.split(",")[:count])}
    result = box.run("--devices=auto", script, env=environment)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"sum {count * (count + 1) // 2}\n") == count
