"""A test-db file: for each context, blocks of list lines, and the condition under which each block applies."""

import fnmatch
import operator
import platform
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import yaml

from treadle_common.errors import UserError
from treadle_common.text_files import read_text
from treadle_qualify import hardware
from treadle_qualify.lists import lines

_BOUNDS = {"gte": operator.ge, "gt": operator.gt, "lte": operator.le, "lt": operator.lt}


def read(path: Path, prefix: str | None, match: str | None) -> list[lines.Entry]:
    """The entries of the blocks that apply. `match` is `KEY=VALUE,...`, and overrides what the machine says."""
    pairs = [[part.strip() for part in pair.split("=")] for pair in match.split(",")] if match else []
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise UserError(f"--test-db-match takes KEY=VALUE,KEY=VALUE, not {match!r}")
    given = dict(pairs)
    facts = _machine() | given
    entries: list[lines.Entry] = []
    refusals, keys = [], set()
    try:
        for where, condition, tests in _blocks(path):
            terms = [(kind, key, wanted) for kind, group in condition.items() for key, wanted in (group or {}).items()]
            keys |= {key for _, key, _ in terms}
            unmet = [key for kind, key, wanted in terms if not _meets(where, kind, wanted, facts.get(key))]
            refusals += [f"{key} is {facts[key] or 'unknown'}" for key in unmet[:1]]
            entries += filter(None, (lines.parse(test, where, prefix) for test in ([] if unmet else tests)))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML: {' '.join(str(error).split())}") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path}: each context must be a list of a `condition` and `tests`, which are lines") from error
    if unused := sorted(given.keys() - keys):
        raise UserError(f"--test-db-match: no condition in {path} has {unused[0]}; they have {', '.join(sorted(keys))}")
    if refusals and not entries:
        why = " and ".join(dict.fromkeys(refusals))
        warnings.warn(f"no block of {path} applies, as {why}; see --test-db-match", stacklevel=1)
    return entries


def _blocks(path: Path) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
    # Every value stays a string, or the version 22.10 would be the number 22.1.
    for context, blocks in yaml.load(read_text(path), yaml.BaseLoader).items():
        for number, block in enumerate([] if context == "version" else blocks, 1):
            where = f"{path}, block {number} of {context}"
            if unknown := block.keys() - {"condition", "tests"}:
                raise UserError(f"{where}: a block has `condition` and `tests`, not `{min(unknown)}`")
            condition = block.get("condition") or {}
            yield where, condition | {"terms": {"context": context, **(condition.get("terms") or {})}}, block["tests"]


def _meets(where: str, kind: str, wanted: Any, fact: str | None) -> bool:
    """A key with no value here, such as a CI stage that was not given, limits nothing."""
    if kind not in ("terms", "wildcards", "ranges"):
        raise UserError(f"{where}: a condition has `terms`, `wildcards` and `ranges`, not `{kind}`")
    if fact is None:
        return True
    if kind == "ranges":
        try:
            return all(_BOUNDS[bound](float(fact or 0), float(limit)) for bound, limit in wanted.items())
        except (KeyError, ValueError) as error:
            raise UserError(f"{where}: cannot compare {fact!r} with {wanted}; use {', '.join(_BOUNDS)}") from error
    same = operator.eq if kind == "terms" else fnmatch.fnmatchcase
    return any(same(fact.lower(), each.lower()) for each in ([wanted] if isinstance(wanted, str) else wanted))


def _machine() -> dict[str, str]:
    devices, release = hardware.visible_devices(), platform.freedesktop_os_release()
    first = devices[0] if devices else hardware.Device("")
    facts = {
        "system_gpu_count": len(devices),
        "gpu": first.name,
        "gpu_memory": first.memory_mib or 0,
        "compute_capability": (first.sm or 0) / 10,
        "supports_fp8": (first.sm or 0) >= 89,
        "cpu": platform.machine(),
        "is_aarch64": platform.machine() == "aarch64",
        "sysname": platform.system(),
        "is_linux": platform.system() == "Linux",
        "linux_distribution_name": release["ID"],
        "linux_version": release.get("VERSION_ID", ""),
        "host_mem_total_mib": psutil.virtual_memory().total >> 20,
        "host_mem_available_mib": psutil.virtual_memory().available >> 20,
    }
    return {key: str(value) for key, value in facts.items()}
