"""Sharing out a node's devices, cores and threads among its ranks."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle_common import devices, host
from treadle_common.errors import UserError
from treadle_common.schedulers import Node
from treadle_launcher.options import Accelerator

MAX_RANKS = 1024  # On one node. A slip of the finger should not be a fork bomb.

_MASKS = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}


@dataclasses.dataclass(frozen=True)
class Devices:
    """The chosen devices, as torch spells them, and the same choice as Fabric reads it from LT_DEVICES, if set."""

    names: tuple[str, ...]
    for_fabric: str | None


def choose_devices(accelerator: Accelerator | None, spec: str, node: Node, environment: Mapping[str, str]) -> Devices:
    """Resolves `--accelerator` and `--devices` against what the machine has."""
    wanted = _parse_devices(spec)
    kind, present = _detect(accelerator, environment)
    if kind == "cpu":
        if wanted == "auto":
            wanted = 1
        if not isinstance(wanted, int):
            raise UserError(f"--devices {spec} picks accelerators, but this job runs on the CPU; give a process count")
        return Devices(("cpu",) * wanted, str(wanted))
    if isinstance(wanted, list):
        indices = wanted
    else:
        count = wanted if isinstance(wanted, int) else max(1, present // node.on_host)
        # Nodes that share a host take turns, unless the scheduler has already shown each only its own devices.
        first = node.slot * count if present >= node.on_host * count else 0
        indices = list(range(first, first + count))
    if max(indices) >= present:
        raise UserError(
            f"--devices {spec} needs {kind}:{max(indices)}, but the last visible device is {kind}:{present - 1}"
            + _mask_note(kind, environment)
        )
    if isinstance(wanted, list) or indices[0]:
        for_fabric = ",".join(map(str, indices)) + ("," if len(indices) == 1 else "")
    else:
        for_fabric = str(len(indices))
    return Devices(tuple(f"{kind}:{index}" for index in indices), for_fabric)


def count_processes(spec: str, environment: Mapping[str, str]) -> Devices:
    """Resolves `--nproc-per-node`. A count says nothing of devices: the script chooses."""
    text = spec.strip().lower()
    if re.fullmatch(r"\d{1,9}", text) and 1 <= int(text) <= MAX_RANKS:
        return Devices(("any",) * int(text), None)
    if text not in ("auto", "cpu", "gpu", "npu"):
        raise UserError(f"--nproc-per-node must be from 1 to {MAX_RANKS}, or auto, cpu, gpu or npu, not {spec!r}")
    kind, present = _detect(text, environment, "--nproc-per-node")
    if kind == "cpu":
        return Devices(("cpu",) * len(os.sched_getaffinity(0)), None)
    return Devices(tuple(f"{kind}:{index}" for index in range(present)), None)


def _parse_devices(spec: str) -> int | list[int] | str:
    """A count, a list of indices, "auto" or "-1"."""
    text = spec.strip().lower()
    if text in ("auto", "-1"):
        return text
    if re.fullmatch(r"\d{1,9}", text):
        if not 1 <= int(text) <= MAX_RANKS:
            hint = "; for the device with index 0, write `0,`" if int(text) == 0 else ""
            raise UserError(f"--devices must count from 1 to {MAX_RANKS} devices, not {text}{hint}")
        return int(text)
    indices = parse_indices(text)
    if indices is None:
        raise UserError(f"--devices must be a count (2), a list (1,3 or 3,), -1 or auto, not {spec!r}")
    for position, index in enumerate(indices):
        if index in indices[:position]:
            raise UserError(f"--devices {spec} names device {index} twice")
    return indices


def parse_indices(text: str) -> list[int] | None:
    """Reads `1,3`, `3,` or `[1, 3]`; None if the text is no such list."""
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1].strip()
    entries = text.removesuffix(",").split(",")
    return list(map(int, entries)) if all(re.fullmatch(r"\s*\d{1,9}\s*", entry) for entry in entries) else None


def _detect(accelerator: str | None, environment: Mapping[str, str], flag: str = "--accelerator") -> tuple[str, int]:
    if accelerator == "tpu":
        raise UserError("--accelerator tpu is not supported: torch_xla starts its own processes; run the script itself")
    if accelerator == "mps":
        raise UserError("--accelerator mps needs a Mac's GPU, and the launcher runs on Linux; use cpu, cuda or npu")
    detect = accelerator in (None, "auto")
    for kind, spellings, find in (
        ("cuda", ("cuda", "gpu"), devices.cuda_devices),
        ("npu", ("npu",), devices.ascend_devices),
    ):
        if detect or accelerator in spellings:
            if present := len(find(environment)):
                return kind, present
            if not detect:
                note = _mask_note(kind, environment)
                raise UserError(f"{flag} {accelerator}: no such device is visible{note}; try {flag} cpu")
    if not detect and accelerator != "cpu":
        raise UserError(f"unknown accelerator {accelerator!r}; use cpu, gpu, cuda, npu or auto")
    return "cpu", 0


def _mask_note(kind: str, environment: Mapping[str, str]) -> str:
    mask = _MASKS[kind]
    return f" ({mask}={environment[mask]})" if mask in environment else ""


def share_cpus(ranks: int, node: Node, bind: bool, root: Path = Path("/")) -> list[tuple[tuple[int, ...], int]]:
    """Each rank's cores (none unless `bind`) and thread count. `root` holds proc/ and sys/."""
    cpus = os.sched_getaffinity(0)
    # Where a scheduler has narrowed the mask, that is this node's share already.
    nodes, slot = (node.on_host, node.slot) if len(cpus) == os.cpu_count() else (1, 0)
    threads = max(1, host.allowed_cpus(root) // (ranks * nodes))
    if not bind:
        return [((), threads)] * ranks
    shares = split_cores(sorted(cpus), ranks * nodes, root)[slot * ranks : (slot + 1) * ranks]
    return [(cores, min(threads, len(cores))) for cores in shares]


def split_cores(cpus: Sequence[int], parts: int, root: Path) -> list[tuple[int, ...]]:
    """Runs of neighbouring cores. A core's hardware threads stay together while there are cores enough."""
    if parts > len(cpus):
        raise UserError(f"--bind-cores needs a CPU for each of {parts} ranks, but only {len(cpus)} can be used")
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in cpus:
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        try:
            place = int((topology / "physical_package_id").read_text()), int((topology / "core_id").read_text())
        except OSError:
            place = 0, cpu  # Some sandboxes hide the topology.
        cores.setdefault(place, []).append(cpu)
    units = [cores[place] for place in sorted(cores)]
    if parts > len(units):
        units = [[cpu] for core in units for cpu in core]
    bounds = [len(units) * part // parts for part in range(parts + 1)]
    return [
        tuple(sorted(cpu for unit in units[bounds[part] : bounds[part + 1]] for cpu in unit)) for part in range(parts)
    ]
