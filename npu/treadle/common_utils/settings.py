"""A flat recipe as a dict of dicts, which upstream's runners read and update in place."""

import enum
import os
import re
from typing import Any, TypeVar

import yaml

from treadle.common_utils.sizes import ceil_div, require_count
from treadle.config.recipe import rules, yaml_file
from treadle_common.errors import UserError

T = TypeVar("T")

_GROUP_SIZE = re.compile(r"(\w+_)?(tp|ep|cp|kvp)_size")


class MicroBatchMode(enum.Enum):
    DISABLE = 0
    PREFILL_MICRO_BATCH_DP_EP = 1
    PREFILL_MICRO_BATCH_SP_TP_EP = 2


def override(func: T) -> T:
    """Tells the reader that a method overrides its parent's."""
    return func


def read_yaml(yaml_file_path: str | os.PathLike[str]) -> Any:
    """The file's values, as PyYAML types them."""
    return yaml_file.read(yaml_file_path, yaml.safe_load)


def update_settings(runner_settings: dict[str, Any], module_name: str, key: str, value: object) -> dict[str, Any]:
    """Sets one key of a section in place, and returns the settings."""
    if not isinstance(runner_settings.get(module_name), dict):
        raise UserError(f"the settings have no section {module_name} in which to set {key}")
    runner_settings[module_name][key] = value
    return runner_settings


def check_common_parallel_settings(world_size: int, runner_settings: dict[str, Any]) -> None:
    """Raises ValueError unless each group's size divides the world, and a stated batch shares out evenly."""
    require_count("world_size", world_size)
    stated = _section(runner_settings, "parallel_config")
    sizes = {key: size for key, size in stated.items() if _GROUP_SIZE.fullmatch(str(key))}
    for key, size in sizes.items():
        require_count(key, size)
    rules.require_divisors(world_size, sizes)
    if (batch_size := _section(runner_settings, "data_config").get("batch_size")) is not None:
        require_count("batch_size", batch_size)
        rules.require_even_batch(batch_size, world_size, sizes)


def update_common_vars(world_size: int, runner_settings: dict[str, Any]) -> None:
    """Checks the settings, then adds the derived sizes to parallel_config and data_config in place."""
    check_common_parallel_settings(world_size, runner_settings)
    parallel, data = _section(runner_settings, "parallel_config"), _section(runner_settings, "data_config")
    next_n = _section(runner_settings, "model_config").get("next_n", 0)
    positions = data.get("max_new_tokens", 32) * (next_n + 1) + data.get("input_max_len", 32)
    parallel.update({name: world_size // parallel.get(source, 1) for name, source in rules.DERIVED_FROM.items()})
    # Rounded up: cp_size, kvp_size or an unstated batch can leave fewer requests than ranks.
    requests = ceil_div(data.get("batch_size") or 1, parallel["attn_dp_size"])
    data.update(batch_size_per_rank=requests, max_position_embeddings=positions)
    runner_settings.update(parallel_config=parallel, data_config=data)


def _section(runner_settings: dict[str, Any], name: str) -> dict[str, Any]:
    section = runner_settings.get(name)
    return {} if section is None else section
