"""Each rank's memory, from the same slices and sizes that a run would use."""

import collections
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from treadle.checkpoint.config import Config, read_json
from treadle.checkpoint.manifest import read_manifest
from treadle.checkpoint.tensors import fp8_block
from treadle.models.families import read_spec
from treadle.models.spec import LayerSpec, Linear, MatrixSpec, MixtureSpec, Spec
from treadle.parallel.sharding import shard
from treadle.placement import context_for, footprint, formats_for
from treadle.recipe import Recipe
from treadle.recipe.groups import holds_experts_only
from treadle.recipe.rules import tp_sizes
from treadle.settings import Sampling, Settings
from treadle.step import PAGE_SIZE, pages_for
from treadle_common import host
from treadle_common.errors import UserError


def add_memory(
    report: dict[str, Any], recipe: Recipe, model: str, path: Path, settings: Settings, device_bytes: int | None
) -> None:
    """Fills in `memory` and each rank's bytes, or else `no_memory_reason`. `path` is the model's config.json."""
    config = Config(read_json(path), str(path))
    try:
        spec, stored = read_spec(config), _stored_dtype(config)
    except UserError as error:
        report["no_memory_reason"] = str(error)
        return
    if (manifest := read_manifest(path.parent, verify=False)) and manifest.quant != "none" and settings.quant == "auto":
        settings = replace(settings, quant=manifest.quant)
    if not recipe.next_n or recipe.draft_model_path:
        spec = replace(spec, predictor=None)

    notes = ["The draft model is not counted."] if recipe.draft_model_path else []
    notes += ["The layers are not split by pp_size."] if recipe.pp_size > 1 else []
    tokens = context_for(settings, spec)
    if recipe.input_max_len and not settings.max_context:
        tokens = recipe.input_max_len + (recipe.max_new_tokens or Sampling.max_new_tokens) + (recipe.next_n or 0)
        if tokens > spec.context:
            notes.append(f"The recipe allows {tokens} tokens a request, and the model has {spec.context} positions.")
            tokens = spec.context
    requests = recipe.requests_a_rank or 1
    cached_tokens = requests * pages_for(-(-tokens // recipe.kvp_size)) * PAGE_SIZE
    usable, usable_from = _usable(recipe, settings, device_bytes)

    sizer = _Sizer(spec, recipe, stored, settings)
    for rank in report["ranks"]:
        weight_bytes, token_bytes = sizer.bytes_of(rank["rank"])
        rank.update(weight_bytes=weight_bytes, cache_bytes=token_bytes * cached_tokens)
        rank["fits"] = None if usable is None else weight_bytes + rank["cache_bytes"] <= usable
    report["memory"] = {
        "model": model,
        "weight_format": footprint(replace(spec, layers=[]), stored, settings).weight_format,
        "cache_dtype": str(formats_for(settings, stored).cache).removeprefix("torch."),
        "requests": requests,
        "request_tokens": tokens,
        "usable_bytes": usable,
        "usable_from": usable_from,
        "fits": None if usable is None else all(rank["fits"] for rank in report["ranks"]),
        "notes": notes,
    }


class _Sizer:
    """Slices one layer of each shape, for one rank of each place in the groups, so that big models plan at once."""

    def __init__(self, spec: Spec, recipe: Recipe, stored: torch.dtype, settings: Settings) -> None:
        self._spec, self._recipe, self._stored, self._settings = spec, recipe, stored, settings
        self._bare = replace(spec, layers=[], predictor=None)
        self._period = math.lcm(*tp_sizes(recipe).values())
        self._known: dict[int, tuple[int, int, int]] = {}
        self._alike: dict[tuple[int, ...], list[LayerSpec]] = collections.defaultdict(list)
        for layer in spec.layers:
            self._alike[tuple(weight.size for weight in replace(self._bare, layers=[layer]).weights())].append(layer)

    def bytes_of(self, rank: int) -> tuple[int, int]:
        """Of its weights, and of a token in its cache."""
        place = rank % self._period
        if place not in self._known:
            self._known[place] = self._measure(place)
        weights, experts, token = self._known[place]
        if not self._recipe.enable_afd:
            return weights, token
        return (experts, 0) if holds_experts_only(self._recipe, rank) else (weights - experts, token)

    def _measure(self, rank: int) -> tuple[int, int, int]:
        plan = replace(self._recipe.plan, world_size=self._recipe.module_ranks)
        one_of_each = replace(self._spec, layers=[layers[0] for layers in self._alike.values()])
        own = shard(one_of_each, plan, rank, formats_for(self._settings, self._stored).int8)
        weights, token = self._bytes(replace(own, layers=[]))
        bare = replace(own, layers=[], predictor=None)
        bare_bytes, experts = self._bytes(bare)[0], 0
        each = footprint(bare, self._stored, self._settings).bytes_per_weight
        for layer, alike in zip(own.layers, self._alike.values(), strict=True):
            alone = replace(bare, layers=[self._split_output(layer)])
            alone_bytes, layer_token = self._bytes(alone)
            layer_bytes = len(alike) * (alone_bytes - bare_bytes)
            weights, token = weights + layer_bytes, token + len(alike) * layer_token
            experts += int(len(alike) * _expert_weights(layer) * each)
        return weights, experts, token

    def _bytes(self, spec: Spec) -> tuple[int, int]:
        sizes = footprint(spec, self._stored, self._settings)
        return sizes.weight_bytes, sizes.token_bytes

    def _split_output(self, layer: LayerSpec) -> LayerSpec:
        """Under attention TP, the output projection is split already."""
        if self._recipe.plan.attn_tp_size > 1:
            return layer
        rows, columns = layer.attention.output.stack[0][0].shape
        output = MatrixSpec([[Linear("o_proj", (rows, -(-columns // self._recipe.o_proj_tp_size)))]])
        return replace(layer, attention=replace(layer.attention, output=output))


def _expert_weights(layer: LayerSpec) -> int:
    if not isinstance(mixture := layer.feed_forward, MixtureSpec):
        return 0
    return sum(part.gated.size + part.down.size for part in (mixture.experts, mixture.shared) if part)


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
