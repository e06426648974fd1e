"""Resolves the options, once: flags or keywords win over `--set`, which wins over the recipe. It needs no torch."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.config.adapters import ADAPTER_CONFIG, OWN, base_of, named_adapters
from treadle.config.options import BATCH_SIZE, MEMORY_FRACTION, STEP_TOKENS, ExeMode, Options, PathLike
from treadle.config.plan import Plan
from treadle.config.sampling import Sampling
from treadle.weights.manifest import Manifest, read_manifest
from treadle_common.errors import UserError

OWN_BACKENDS = {"cpu": "cpu", "cuda": "cuda", "npu": "ascend"}
REQUEST_KEYS = {
    "prompt_cap": "input_truncated_len",
    "sampling": "max_new_tokens and the sampling keys",
    "chat": "tokenizer_mode",
}
"""The settings that shape requests, with their names in a recipe. Not every command has a use for them."""


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """`quant`, `device` and `backend` are no longer `auto`. What is left open depends on the weights or the machine."""

    model: PathLike
    exe_mode: ExeMode = "replay"
    max_batch_size: int = BATCH_SIZE
    max_step_tokens: int = STEP_TOKENS
    next_n: int = 0
    keeps_formats: bool = False
    """Whether `quant` was left open, so that a file that another program quantised keeps its own precision."""
    adapters: Mapping[str, Path] = field(default_factory=dict)
    base: str | None = None
    """The model to load, if `model` is an adapter's folder."""

    # What only a recipe can set.
    plan: Plan = field(default_factory=Plan)
    micro_batches: bool = False
    random_weights: bool = False
    memory_fraction: float = MEMORY_FRACTION
    """Of an accelerator's free memory, for weights and cache."""
    trace_folder: Path | None = None
    prompt_cap: int | None = None
    """Longer prompts are cut."""
    chat: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    """For a call that states none."""
    recipe_sampling: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `sampling` that a recipe states, though they may equal the defaults."""
    switches: Mapping[str, object] = field(default_factory=dict)
    """Feature switches, under their own names."""
    unused: Sequence[str] = ()
    """What was asked for, and has no effect."""

    def report_unused(self) -> None:
        if self.unused:
            logging.getLogger("treadle").warning("not acted on here: %s", ", ".join(self.unused))


def resolve(
    options: Options, uses: Collection[str] = REQUEST_KEYS, to_run: bool = True, picks_adapters: bool = True
) -> Settings:
    """`uses` names those of REQUEST_KEYS on which the caller acts."""
    if options.lora and not picks_adapters:
        raise UserError("this command applies no adapter of --lora; give the adapter's folder as --model")
    device = options.device.replace("auto", "cpu")
    stated = _from_recipe(options, device) if options.recipe is not None or options.set else {}
    stated |= {name: value for name, value in vars(options).items() if value not in (None, "auto")}
    if "model" not in stated:
        raise UserError("--model is required, unless a recipe has model_path; see --help")
    stated = {"device": device, "backend": OWN_BACKENDS[device]} | stated
    unused = [
        *stated.pop("unused", ()),
        *(key for name, key in REQUEST_KEYS.items() if name not in uses and stated.pop(name, None)),
    ]
    folder = Path(os.path.expanduser(stated["model"]))
    stated["adapters"] = named_adapters(options.lora)
    if base := base_of(folder):
        stated |= {"base": base[0], "revision": stated.get("revision", base[1])}
        stated["adapters"][OWN], folder = folder, Path(os.path.expanduser(base[0]))
    elif os.path.isfile(folder) and os.path.isfile(folder.with_name(ADAPTER_CONFIG)) and not options.lora:
        # It may well have been merged into the file already.
        unused.append(f"the adapter in {folder.parent} (--lora applies it)")
    manifest = read_manifest(folder, verify=False)
    if manifest and manifest.engine and to_run:
        stated |= _as_built(folder, manifest, stated)
    stated["keeps_formats"] = "quant" not in stated
    stated.setdefault(
        "quant", manifest.quant if manifest and manifest.quant != "none" else "int8" if device == "cpu" else "none"
    )
    plan = stated.get("plan", Plan())
    stated.setdefault("max_step_tokens", STEP_TOKENS * plan.cp_size)
    if plan.kvp_size > 1 and stated.get("next_n"):
        raise UserError(f"kvp_size {plan.kvp_size} needs next_n 0 (not {stated['next_n']})")
    if plan.world_size == 1 and stated.pop("micro_batches", False):
        unused.append("micro_batch_mode")
    if stated["adapters"] and not to_run:
        raise UserError("convert and build take no adapter; give them its base model, and run that with --lora")
    if stated["adapters"] and (stated["backend"] != "cpu" or plan.world_size > 1):
        raise UserError("LoRA runs only on the cpu backend, with one rank; merge it with PEFT's merge_and_unload")
    if not stated.get("next_n"):
        if "drafter" in stated:
            raise UserError(f"--drafter {stated['drafter']} needs --next-n, the number of drafts in a step")
        unused += ["draft_model_path (next_n is 0)"] * bool(stated.pop("draft_model_path", None))
    return Settings(**stated, unused=unused)


def check_engine(folder: Path, manifest: Manifest, device: str, backend: str, plan: Plan) -> None:
    assert manifest.engine
    if manifest.engine.device != (asked := "the reference backend" if backend == "reference" else device):
        raise UserError(f"{folder} is an engine for {manifest.engine.device}, not {asked}; use its checkpoint")
    if manifest.engine.plan != plan:
        raise UserError(
            f"{folder} is an engine for {manifest.engine.plan}; state that plan or none, or use its checkpoint"
        )


def _as_built(folder: Path, manifest: Manifest, stated: Mapping[str, Any]) -> dict[str, Any]:
    """What an engine has fixed. Asking for anything else is refused."""
    target = manifest.engine
    assert target
    plan = target.plan if stated.get("plan", Plan()) == Plan() else stated["plan"]
    check_engine(folder, manifest, stated["device"], stated["backend"], plan)
    built = {"quant": manifest.quant, "dtype": manifest.dtype}
    for name, value in built.items():
        if stated.get(name, "auto") not in ("auto", value):
            raise UserError(f"{folder} was built with {name} {value}; leave --{name} out, or build another")
    if stated.get("max_context", 0) > target.max_context:
        raise UserError(f"{folder} was built for {target.max_context} positions; build one for more")
    return built | {
        "plan": plan,
        "max_batch_size": min(stated.get("max_batch_size", BATCH_SIZE), target.max_batch_size),
    }


def _from_recipe(options: Options, device: str) -> dict[str, Any]:
    from treadle.config.recipe.load import load_recipe  # Most runs have no recipe, and need not wait for YAML.

    recipe = load_recipe(options.recipe, [options.set] if isinstance(options.set, str) else options.set)
    keys = ("max_new_tokens", "temperature", "top_p", "top_k", "seed")
    given = {name: value for name in keys if (value := getattr(recipe, name)) is not None}
    sampling = Sampling(**given)
    stated = {name: getattr(recipe, name) for name in ("plan", "exe_mode", "dtype", "next_n", "draft_model_path")} | {
        "model": recipe.model_path,
        "max_batch_size": recipe.requests_a_rank,
        "max_step_tokens": recipe.max_prefill_tokens,
        "prompt_cap": recipe.input_max_len,
        "memory_fraction": recipe.mem_fraction_static,
        "micro_batches": recipe.micro_batch_mode > 0,
        "random_weights": not recipe.with_ckpt,
        "trace_folder": Path(os.path.expanduser(recipe.output_path or ".")) if recipe.enable_profiler else None,
        "chat": recipe.tokenizer_mode == "chat",
        "sampling": None if sampling == Sampling() else sampling,
        "recipe_sampling": given,
        "switches": {**recipe.switches, **({"output_path": recipe.output_path} if recipe.output_path else {})},
        "unused": recipe.not_acted_on(device),
    }
    return {name: value for name, value in stated.items() if value not in (None, "", "auto")}
