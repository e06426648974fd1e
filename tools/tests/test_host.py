import os

import pytest

from treadle_common import host

V1 = {"proc/self/cgroup": "4:memory:/job\n1:cpu,cpuacct:/job\n"}
V2 = {"proc/self/cgroup": "0::/pod/job\n"}


def machine(root, files):
    for name, text in {"proc/meminfo": "MemTotal: 64 kB\nMemAvailable: 8 kB\n", **files}.items():
        path = root / (name if name.startswith(("proc", "sys")) else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 8),
        (V2 | {"pod/job/cpu.max": "max 100000"}, 8),
        (V2 | {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        (V2 | {"cpu.max": "5000 100000"}, 1),
        (V2 | {"cpu.max": "6400000 100000"}, 8),
        (V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}, 8),
        (V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 2),
        (
            {"proc/self/cgroup": "3:cpuset:/\n2:cpuacct,cpu:/job\n"}
            | {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"},
            3,
        ),
    ],
)
def test_cpus(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    assert host.allowed_cpus(machine(tmp_path, files)) == cpus


def test_cores_and_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 4, 5, 7})
    assert (host.allowed_cores(machine(tmp_path, V2)), host.numa_nodes(tmp_path)) == (6, [])
    files = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}\n" for n in range(8)}
    nodes = enumerate(["0-1,4-5\n", "2-3,6-7\n", "\n"])
    machine(tmp_path, files | {f"sys/devices/system/node/node{n}/cpulist": cpus for n, cpus in nodes})
    assert (host.allowed_cores(tmp_path), host.numa_nodes(tmp_path)) == (4, [{0, 1, 4, 5}, {2, 7}])
    assert host.allowed_cores(machine(tmp_path, {"cpu.max": "300000 100000"})) == 3


@pytest.mark.parametrize(
    ("files", "available"),
    [
        (V2 | {"pod/memory.max": "max"}, 8192),
        (V2 | {"pod/memory.max": "5000", "pod/memory.stat": "anon 1000\nfile 3000"}, 4000),
        (V1 | {"memory/job/memory.limit_in_bytes": "3000", "memory/job/memory.stat": "total_rss 500"}, 2500),
        (V2 | {"pod/memory.max": "5000", "pod/memory.high": "max"}, 5000),
        (V2 | {"pod/memory.max": "max", "pod/memory.high": "3000", "pod/memory.stat": "anon 1000"}, 2000),
        (V2 | {"pod/memory.max": "5000", "pod/memory.stat": "anon 1000\nfile 3000\nshmem 2500"}, 1500),
        (V1 | {"memory/memory.limit_in_bytes": "3000", "memory/memory.stat": "shmem 9\ntotal_shmem 700"}, 2300),
    ],
)
def test_memory(tmp_path, files, available):
    assert host.available_memory(machine(tmp_path, files)) == available
