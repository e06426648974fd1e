"""The CPUs and memory that this process may really use, inside a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def allowed_cpus(root: Path = Path("/")) -> int:
    """The smaller of the affinity mask and the cgroup quota, rounded up. `root` holds proc/ and sys/."""
    cpus = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu", root):
        limit = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if limit and limit[0] not in ("max", "-1"):
            cpus = min(cpus, math.ceil(int(limit[0]) / int(limit[1])))
    return cpus


def allowed_cores(root: Path = Path("/")) -> int:
    """As `allowed_cpus`, but CPUs that are hardware threads of one core count once."""
    cpus, top = os.sched_getaffinity(0), root / "sys/devices/system/cpu"
    cores = {min(_cpu_list(top / f"cpu{cpu}/topology/thread_siblings_list") | {cpu}) for cpu in cpus}
    return min(len(cores), allowed_cpus(root))


def numa_nodes(root: Path = Path("/")) -> list[set[int]]:
    """The CPUs of the affinity mask, by node."""
    nodes = (_cpu_list(path) & os.sched_getaffinity(0) for path in root.glob("sys/devices/system/node/node*/cpulist"))
    return sorted(filter(None, nodes), key=min)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can be allocated without swapping or passing a cgroup limit."""
    available = _field(root / "proc/meminfo", "MemAvailable:") * 1024
    for group in _cgroups("memory", root):
        # Shared memory counts as page cache, but cannot be dropped. Over memory.high a group is all but stopped.
        is_v1 = (group / "memory.limit_in_bytes").exists()
        held = ("total_rss", "total_shmem") if is_v1 else ("anon", "shmem")
        for limit_file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = _words(group / limit_file)
            if limit and limit[0] != "max":
                available = min(available, int(limit[0]) - sum(_field(group / "memory.stat", name) for name in held))
    return max(available, 0)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, whose limits bind it too, in cgroup v1 and v2."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, membership = line.partition(":")
        controllers, _, name = membership.partition(":")
        if name and (not controllers or controller in controllers.split(",")):
            group, top = Path(name.lstrip("/")), root / "sys/fs/cgroup"
            # A v1 mount is named for its controllers, in any order.
            mounts = [each for each in top.glob("*") if controller in each.name.split(",")] if controllers else [top]
            yield from (mount / folder for mount in mounts for folder in (group, *group.parents))


def _cpu_list(path: Path) -> set[int]:
    """Such as `0-3,8`."""
    spans = (span.split("-") for word in _words(path) for span in word.split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _field(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0
