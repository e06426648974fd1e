"""Checks and spellings of config.json's keys that several families share."""

import json
from collections.abc import Sequence

from treadle.config.json_file import Config
from treadle_common.errors import UserError

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_OLDER_TYPES = {"attention": FULL, "mamba": LINEAR}


def only(config: Config, **values: object) -> None:
    """Refuses a key that asks for other arithmetic than the family has."""
    for key, value in values.items():
        if (stated := config.values.get(key, value)) != value:
            raise UserError(f"{config.where}: {key} must be {json.dumps(value)}, not {json.dumps(stated)}")


def respelt(config: Config, **keys: str) -> Config:
    """Gives each of the usual keys the value of the family's own, where the file has that."""
    return config.with_values(**{usual: config.values[own] for usual, own in keys.items() if own in config})


def layer_types(config: Config, key: str = "layer_types") -> list[str]:
    return [_OLDER_TYPES.get(each, each) for each in config.items(key, str)]


def layer_type(config: Config, index: int, known: Sequence[str], default: str, key: str = "layer_types") -> str:
    """An MTP layer, which comes after those in the list, has the default."""
    if not (types := layer_types(config, key)) or index >= config.size("num_hidden_layers"):
        return default
    if len(types) != config.size("num_hidden_layers") or types[index] not in known:
        raise UserError(f"{config.where}: {key} must name {' or '.join(known)} for each layer")
    return types[index]


def of_layer(config: Config, index: int, *keys: str) -> Config:
    """With what `per_layer_config` says of that layer, which may only be those keys."""
    by_layer = config.section("per_layer_config")
    for layer in by_layer:
        if layer.isdecimal() and int(layer) == index:
            own = by_layer.section(layer)
            if others := [key for key in own if key not in keys]:
                raise UserError(f"{own.where}: a layer may have its own {' and '.join(keys)}, but not {others[0]}")
            return config.with_values(**own.values)
    return config
