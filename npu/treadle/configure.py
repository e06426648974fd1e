"""Merges what the user asked for: flags or keywords win over `--set`, which wins over the recipe. It needs no torch."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.checkpoint.manifest import read_manifest
from treadle.parallel.plan import Plan
from treadle.settings import Sampling, Settings
from treadle_common.errors import UserError

PathLike = str | os.PathLike[str]


def configure(
    model: PathLike | None,
    recipe: PathLike | None = None,
    set: Sequence[str] = (),
    to_run: bool = True,
    **keywords: Any,
) -> tuple[PathLike, Settings]:
    """The model, and its settings. A keyword that is None or `auto` was not given."""
    stated: dict[str, Any] = {}
    if recipe is not None or set:
        overrides = [set] if isinstance(set, str) else set
        stated = _from_recipe(recipe, overrides, str(keywords.get("device", "auto")), to_run)
    stated |= {name: value for name, value in keywords.items() if value not in (None, "auto")}
    named = stated.pop("model", None)
    if (model := named if model is None else model) is None:
        raise UserError("--model is required, unless a recipe has model_path; see --help")
    settings = Settings(**stated)
    manifest = read_manifest(Path(os.path.expanduser(model)), verify=False)
    if manifest and manifest.engine and settings.plan == Plan():
        settings = dataclasses.replace(settings, plan=manifest.engine.plan)
    return model, settings


def report_unused(settings: Settings) -> None:
    if settings.unused:
        logging.getLogger("treadle").warning("not acted on here: %s", ", ".join(settings.unused))


def _from_recipe(path: PathLike | None, overrides: Sequence[str], device: str, to_run: bool) -> dict[str, Any]:
    from treadle.recipe import load_recipe  # Most runs have no recipe, and need not wait for YAML.

    recipe = load_recipe(path, overrides)
    if to_run:
        recipe.require_runnable()
    sampling = {name: getattr(recipe, name) for name in ("max_new_tokens", "temperature", "top_p", "top_k", "seed")}
    stated = {
        "model": recipe.model_path,
        "plan": recipe.plan,
        "exe_mode": recipe.exe_mode,
        "dtype": recipe.dtype,
        "next_n": recipe.next_n,
        "draft_model_path": recipe.draft_model_path,
        "max_batch_size": recipe.batch_size and -(-recipe.batch_size // recipe.plan.attn_dp_size),
        "max_step_tokens": recipe.max_prefill_tokens,
        "prompt_cap": recipe.input_max_len,
        "memory_fraction": recipe.mem_fraction_static,
        "micro_batches": recipe.micro_batch_mode > 0,
        "random_weights": not recipe.with_ckpt,
        "trace_folder": Path(os.path.expanduser(recipe.output_path or ".")) if recipe.enable_profiler else None,
        "chat": recipe.tokenizer_mode == "chat",
        "sampling": Sampling(**{name: value for name, value in sampling.items() if value is not None}),
        "switches": {**recipe.switches, **({"output_path": recipe.output_path} if recipe.output_path else {})},
        "unused": recipe.not_acted_on(device.replace("auto", "cpu")),
    }
    return {name: value for name, value in stated.items() if value not in (None, "")}
