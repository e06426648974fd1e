"""Each rank's memory, from the same slices and sizes that a run would use."""

import collections
import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from treadle.backends.step import State
from treadle.config.json_file import Config
from treadle.config.recipe.recipe import Recipe
from treadle.config.sampling import Sampling
from treadle.model.families import read_spec
from treadle.model.linears import int8_matrices, mark_sensitive
from treadle.model.parameters import MatrixSpec
from treadle.model.spec import Layer, Spec
from treadle.runtime.memory import Precision, context_for, dtype_name, sequence_bytes
from treadle.runtime.settings import Settings
from treadle.weights.manifest import read_manifest
from treadle.weights.tensors import fp8_block
from treadle_common import host
from treadle_common.errors import UserError


def add_memory(
    report: dict[str, Any], recipe: Recipe, model: str, path: Path, settings: Settings, device_bytes: int | None
) -> None:
    """Fills in `memory` and each rank's bytes, or else `no_memory_reason`. `path` is the model's config.json."""
    config = Config.read(path)
    try:
        spec, stored = read_spec(config), _stored_dtype(config)
    except UserError as error:
        report["no_memory_reason"] = str(error)
        return
    if not recipe.next_n or recipe.draft_model_path:
        spec = replace(spec, predictor=None)
    spec = mark_sensitive(spec, int8_matrices(spec, read_manifest(path.parent, verify=False), settings.quant))

    notes = ["The draft model is not counted."] if recipe.draft_model_path else []
    notes += ["Each rank also has room for one prompt of another's."] * recipe.plan.guest_contexts
    tokens = context_for(settings, spec)
    if recipe.input_max_len and not settings.max_context:
        tokens = recipe.input_max_len + (recipe.max_new_tokens or Sampling.max_new_tokens) + (recipe.next_n or 0)
        if tokens > spec.context:
            notes.append(f"The recipe allows {tokens} tokens a request, and the model has {spec.context} positions.")
            tokens = spec.context
    requests = recipe.requests_a_rank or 1
    usable, usable_from = _usable(recipe, settings, device_bytes)

    plan = recipe.plan
    precision, period = Precision(replace(settings, plan=plan), stored), math.lcm(*plan.sizes.values())
    step_tokens = recipe.max_prefill_tokens or settings.max_step_tokens * plan.cp_size
    # Ranks with the same place in every group are alike, so big plans take no longer than small ones.
    blocks = (spec.modules_of(precision.shard(first)) for first in range(0, plan.world_size, plan.module_ranks))
    measures = [functools.cache(functools.partial(_measure, each, _alike(each), precision)) for each in blocks]
    for rank in report["ranks"]:
        weight_bytes, block_bytes = measures[rank["rank"] // plan.module_ranks](rank["rank"] % period)
        cache_bytes = (requests + plan.guest_contexts) * sequence_bytes(block_bytes, tokens, step_tokens)
        rank.update(weight_bytes=weight_bytes, cache_bytes=cache_bytes)
        rank["fits"] = None if usable is None else weight_bytes + rank["cache_bytes"] <= usable
    report["memory"] = {
        "model": model,
        "weight_format": precision.name,
        "cache_dtype": dtype_name(precision.cache_dtype),
        "requests": requests,
        "request_tokens": tokens,
        "usable_bytes": usable,
        "usable_from": usable_from,
        "fits": None if usable is None else all(rank["fits"] for rank in report["ranks"]),
        "notes": notes,
    }


def _alike(spec: Spec) -> list[list[Layer]]:
    """The layers, by shape, since slicing one of each is enough."""
    alike = collections.defaultdict(list)
    for layer in spec.layers:
        sizes = (each.size for each in layer.weights() if isinstance(each, MatrixSpec))
        alike[*sizes, *layer.state()].append(layer)
    return list(alike.values())


def _measure(spec: Spec, alike: list[list[Layer]], precision: Precision, rank: int) -> tuple[int, dict[State, int]]:
    """The bytes of a rank's weights, and of a block of each group."""
    shard = precision.shard(rank)
    bare = replace(spec, layers=[]).sliced(shard)
    weights, caches = precision.weight_bytes(bare) + precision.table_bytes(bare), bare.state()
    for layers in alike:
        own = layers[0].shard(shard)
        weights += len(layers) * precision.weight_bytes(own)
        caches += [*own.state()] * len(layers)
    return weights, precision.block_bytes(caches)


def _stored_dtype(config: Config) -> torch.dtype:
    """What `open_source` would find in the weights."""
    if fp8_block(config):
        return torch.float8_e4m3fn
    name = config.text("dtype", config.text("torch_dtype", "bfloat16"))
    return {"float32": torch.float32, "float16": torch.float16}.get(name, torch.bfloat16)


def _usable(recipe: Recipe, settings: Settings, device_bytes: int | None) -> tuple[int | None, str | None]:
    if device_bytes is None:
        if settings.device != "cpu":
            return None, None
        return host.available_memory() // recipe.plan.world_size, "its share of this machine's free memory"
    if settings.device == "cpu":
        return device_bytes, "--device-memory"
    fraction = recipe.mem_fraction_static or settings.memory_fraction
    return int(device_bytes * fraction), f"mem_fraction_static {fraction} of --device-memory"
