"""Which accelerator each rank takes, with a stand-in for torch's view of the devices."""

import types

import pytest
import torch

from treadle.config.options import Options
from treadle.runtime import placement
from treadle.runtime.settings import resolve
from treadle_common.errors import UserError


def gpus_taken(monkeypatch, shown):
    """`shown` has, for each rank of one machine, the GPUs that it sees."""
    settings = resolve(Options(model="m", device="cuda", set=(f"parallel_config.world_size={len(shown)}",)))
    ranks = [placement.RankInfo(rank, rank, len(shown)) for rank in range(len(shown))]
    seen, current = [], []
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: len(seen),
        "set_device": current.append,
        "current_device": lambda: current[-1],
        "mem_get_info": lambda: (1, 1),
        "get_device_properties": lambda device: types.SimpleNamespace(uuid=seen[device.index]),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    devices = []
    for where in ranks:
        seen[:] = shown[where.rank]
        devices.append(placement._device(settings, where)[0])
    taken = [gpus[device.index] for gpus, device in zip(shown, devices, strict=True)]
    for where, device in zip(ranks, devices, strict=True):
        seen[:] = shown[where.rank]
        placement.check_own_device(device, where, lambda _: taken)
    return "".join(taken)


@pytest.mark.parametrize(("shown", "taken"), [(["abc", "abc"], "ab"), (["a", "b", "c"], "abc"), (["ab", "cd"], "ad")])
def test_each_rank_takes_a_gpu_of_its_own(monkeypatch, shown, taken):
    assert gpus_taken(monkeypatch, shown) == taken


@pytest.mark.parametrize("shown", [["a", "a"], ["ab", "ab", "ab"]])
def test_ranks_may_not_share_a_gpu(monkeypatch, shown):
    with pytest.raises(UserError, match=f"^{len(shown)} ranks need a GPU each, and two of them share cuda:0"):
        gpus_taken(monkeypatch, shown)


def test_npus_are_told_apart_by_the_mask(monkeypatch):
    names, device = [], types.SimpleNamespace(type="npu", index=0)

    def check(rank, mask):
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", mask)
        placement.check_own_device(device, placement.RankInfo(rank, rank, 3), lambda own: names.append(own) or names)

    check(0, "4")
    check(1, "5")
    with pytest.raises(UserError, match="need an NPU each"):
        check(2, "5")
