import dataclasses
import os
import sys
from pathlib import Path

import pytest

from treadle_common import devices, schedulers
from treadle_common.errors import UserError
from treadle_launcher import Options, hardware, make_plan

STEP = {"SLURM_STEP_ID": "0", "SLURM_JOB_ID": "771234", "SLURM_STEP_NODELIST": "n[008-010,12],gpu5"}
SRUN = STEP | {"SLURM_NNODES": "5", "SLURM_NTASKS": "5", "SLURM_PROCID": "3"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_NODE_RANK": "0"}


def plan_for(environment=None, **options):
    hidden = {"ASCEND_RT_VISIBLE_DEVICES": "", "PATH": os.devnull}
    return make_plan([__file__], Options(**options), environment=hidden | (environment or {}))


@pytest.mark.parametrize(
    ("spec", "indices", "for_fabric"),
    [
        ("auto", [0, 1, 2, 3], "4"),
        ("-1", [0, 1, 2, 3], "4"),
        ("3", [0, 1, 2], "3"),
        ("3,", [3], "3,"),
        ("0,", [0], "0,"),
        ("1,3", [1, 3], "1,3"),
        ("[3, 1]", [3, 1], "3,1"),
        ("[2]", [2], "2,"),
    ],
)
@pytest.mark.parametrize("accelerator", [None, "auto", "gpu", "cuda"])
def test_devices(four_gpus, accelerator, spec, indices, for_fabric):
    plan = plan_for(four_gpus, accelerator=accelerator, devices=spec)
    assert [rank.device for rank in plan.ranks] == [f"cuda:{index}" for index in indices]
    assert {rank.variables["LT_DEVICES"] for rank in plan.ranks} == {for_fabric}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("1,1", "device 1 twice"),
        ("7", "needs cuda:6"),
        ("4,", "needs cuda:4"),
        ("0", "write `0,`"),
        ("[]", "must be a count"),
        ("-2", "must be a count"),
        ("1,,2", "must be a count"),
        ("99999", "from 1 to 1024"),
    ],
)
def test_bad_devices(four_gpus, spec, message):
    with pytest.raises(UserError, match=message):
        plan_for(four_gpus, devices=spec)


def test_a_mask_of_uuids_is_counted_and_kept(four_gpus):
    mask = "GPU-33aa-bb,GPU-11aa-bb"
    plan = plan_for(four_gpus | {"CUDA_VISIBLE_DEVICES": mask}, devices="auto")
    assert [rank.device for rank in plan.ranks] == ["cuda:0", "cuda:1"]
    assert plan.environment["CUDA_VISIBLE_DEVICES"] == mask


def test_npus_are_detected(monkeypatch):
    monkeypatch.setattr(devices, "ascend_devices", lambda environment: ["4", "5"])
    for accelerator in (None, "npu"):
        assert [rank.device for rank in plan_for(accelerator=accelerator, devices="-1").ranks] == ["npu:0", "npu:1"]


def test_dp_is_one_process(four_gpus):
    (rank,) = plan_for(four_gpus, strategy="dp", devices="2").ranks
    assert (rank.device, rank.variables["LT_DEVICES"], rank.variables["WORLD_SIZE"]) == ("cuda:0,cuda:1", "2", "1")
    (rank,) = plan_for(strategy="dp", devices="2").ranks
    assert (rank.device, rank.variables["LT_DEVICES"]) == ("cpu", "1")


def test_ranks_of_a_later_node():
    plan = plan_for(devices="2", num_nodes=3, node_rank=2)
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "LT_NUM_NODES", "MASTER_PORT")
    assert [plan.variables(plan.ranks[1])[name] for name in names] == ["5", "1", "2", "6", "3", "3", "29400"]


def test_an_outer_launch_leaves_no_trace():
    plan = plan_for(
        {"LT_PRECISION": "16", "LT_CLI_USED": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}, fabric_launch=True
    )
    seen = {**plan.environment, **plan.variables(plan.ranks[0])}
    assert not {"LT_PRECISION", "LT_CLI_USED"} & set(seen)
    assert seen["TORCHELASTIC_USE_AGENT_STORE"] == "False"


def test_the_plan_is_frozen():
    plan = plan_for()
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.prefix = "all"
    with pytest.raises(TypeError):
        plan.environment["A"] = "1"


@pytest.mark.parametrize(("quota", "ranks", "threads"), [("max", 4, 4), ("600000", 2, 3), ("100000", 2, 1)])
def test_threads_share_the_allowance(tmp_path, monkeypatch, quota, ranks, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    for name, text in (("proc/self/cgroup", "0::/job"), ("sys/fs/cgroup/job/cpu.max", f"{quota} 100000")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert hardware.share_cpus(ranks, schedulers.Node(), False, tmp_path) == [((), threads)] * ranks


def test_cores_follow_the_topology(tmp_path):
    for cpu in range(8):  # Two sockets numbered in turn, each with two cores of two threads.
        topology = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "physical_package_id").write_text(f"{cpu % 2}\n")
        (topology / "core_id").write_text(f"{cpu % 4 // 2}\n")
    assert hardware.split_cores(range(8), 2, tmp_path) == [(0, 2, 4, 6), (1, 3, 5, 7)]
    assert hardware.split_cores(range(8), 3, tmp_path) == [(0, 4), (2, 6), (1, 3, 5, 7)]
    assert sorted(hardware.split_cores(range(8), 8, tmp_path)) == [(cpu,) for cpu in range(8)]
    with pytest.raises(UserError, match="only 8"):
        hardware.split_cores(range(8), 9, tmp_path)


@pytest.mark.parametrize(
    ("environment", "options", "place"),
    [
        (SRUN, {}, (5, 3, "n008", 16234)),
        (STEP | {"SLURM_NNODES": "2", "SLURM_NODEID": "1"}, {}, (2, 1, "n008", 16234)),
        (SRUN, {"node_rank": 1, "main_address": "head", "main_port": 1234}, (5, 1, "head", 1234)),
        (SRUN, {"num_nodes": 1}, (1, 0, "127.0.0.1", 0)),
        (SRUN | {"SLURM_STEP_ID": ""}, {}, (1, 0, "127.0.0.1", 0)),
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, {}, (1, 0, "127.0.0.1", 0)),
        (SRUN | {"SLURM_PTY_PORT": "4000"}, {}, (1, 0, "127.0.0.1", 0)),
        (SRUN | MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, {}, (4, 2, "127.0.0.1", 29400)),
        (MPIRUN | {"PMIX_NAMESPACE": "prterun-gpu-01-9229@1"}, {"main_port": 7}, (4, 2, "gpu-01", 7)),
        (MPIRUN | {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.2,127.0.0.3:5"}, {}, (4, 2, "127.0.0.2", 29400)),
    ],
)
def test_schedulers(environment, options, place):
    plan = plan_for(environment, **options)
    assert (plan.num_nodes, plan.node_rank, plan.main_address, plan.main_port) == place


def test_a_scheduler_that_names_no_host():
    with pytest.raises(UserError, match="--main-address"):
        plan_for(MPIRUN)


@pytest.mark.parametrize(
    ("listed", "host", "here"), [("3,1", 0, 3), ("3,1", 1, 1), ("1(x2),2", 1, 1), ("1(x2),2", 2, 2), ("", 1, 2)]
)
def test_slurm_tasks_that_are_spread_unevenly_share_out_their_own_hosts_cores(monkeypatch, listed, host, here):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)))
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    task = SRUN | {"SLURM_NTASKS": "4", "SLURM_NNODES": "2", "SLURM_STEP_TASKS_PER_NODE": listed}
    nodes = [schedulers.scheduled(task | {"SLURM_NODEID": f"{host}", "SLURM_LOCALID": f"{n}"}) for n in range(here)]
    shares = [hardware.share_cpus(1, node, True, Path(os.devnull))[0] for node in nodes]
    assert sorted(cpu for cores, _ in shares for cpu in cores) == list(range(6))
    assert {threads for _, threads in shares} == {6 // here}


def test_tasks_on_one_host_get_different_gpus(four_gpus):
    task = MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}
    (rank,) = plan_for(four_gpus | task, devices="auto").ranks
    assert (rank.device, rank.variables["LT_DEVICES"]) == ("cuda:2", "2,")


@pytest.mark.parametrize(
    ("hosts", "first"), [("a", "a"), ("a,b[1-2]", "a"), ("n[07,09]", "n07"), ("r[1-2]n[01-03].ib,x", "r1n01.ib")]
)
def test_host_lists(hosts, first):
    assert schedulers.first_host(hosts) == first


def test_the_order_of_interpreters(tmp_path):
    for name in ("venv", "given"):
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / "bin/python").symlink_to(sys.executable)
    active, given = {"VIRTUAL_ENV": str(tmp_path / "venv")}, str(tmp_path / "given/bin/python")
    assert plan_for().interpreter == sys.executable
    assert plan_for(active).interpreter == str(tmp_path / "venv/bin/python")
    assert plan_for(active | {"PYTHON_EXEC": given}).interpreter == given
    assert plan_for(active, python=given).interpreter == given
