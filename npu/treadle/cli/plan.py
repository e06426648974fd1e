"""`treadle plan`"""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.cli.plan_config import find_config
from treadle.config.options import Device, Dtype, Options, Quant, RecipeOptions, same_flag
from treadle.config.recipe.load import load_recipe
from treadle.config.recipe.recipe import Recipe
from treadle.distributed.plan import groups_of
from treadle.runtime.settings import resolve
from treadle_common import command
from treadle_common.errors import UserError
from treadle_common.flags import flag

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True, kw_only=True)
class Flags(RecipeOptions):
    """Checks a recipe and shows its groups of ranks, and from a model's config.json, each rank's memory.

    It needs no weights and no accelerator.
    """

    model: str | None = flag(
        "A hub name, a folder or a config.json. Default: the recipe's model_path.", default=None, metavar="NAME_OR_PATH"
    )
    revision: str | None = same_flag("revision")
    device: Device = flag("The device to plan for; auto is the CPU.", default="auto")
    device_memory: str | None = flag(
        "What each rank has, such as 64GiB. Default on a CPU: an equal share of this machine's free memory.",
        default=None,
        metavar="SIZE",
    )
    quant: Quant = same_flag("quant")
    dtype: Dtype = flag("The type of unquantised weights; auto is the recipe's, or the checkpoint's.", default="auto")
    max_context: int | None = flag(
        "The tokens of a request. Default: what the recipe allows, or the model's context.", default=None, minimum=1
    )
    json: bool = flag("Print one JSON object, which lists every rank.", default=False)


def run(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "treadle plan --recipe FILE [--model NAME_OR_PATH] [flags]")
    if flags.recipe is None and not flags.set and flags.model is None:
        raise UserError("there is nothing to plan; give --recipe, --set or --model")
    recipe = load_recipe(flags.recipe, flags.set)
    device: Device = "cpu" if flags.device == "auto" else flags.device
    device_bytes = None if flags.device_memory is None else _parse_size(flags.device_memory)
    report = _layout(recipe, device)
    model = recipe.model_path if flags.model is None else flags.model
    try:
        if model is None:
            raise UserError("no model is named; give --model")
        config = find_config(model, flags.revision, was_typed=flags.model is not None)
    except UserError as error:
        if flags.model is not None:
            raise
        report["no_memory_reason"] = str(error)  # A recipe's model_path is often another machine's.
    else:
        from treadle.cli.plan_memory import add_memory  # It imports torch.

        dtype = (recipe.dtype or "auto") if flags.dtype == "auto" else flags.dtype
        settings = resolve(
            Options(model=config.parent, quant=flags.quant, dtype=dtype, device=device, max_context=flags.max_context),
            to_run=False,
        )
        add_memory(report, recipe, model, config, settings, device_bytes)
    print(json.dumps(report) if flags.json else "\n".join(_describe(report)))


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    size = float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""] if match else 0
    if size < 4096:  # A bare 64 is not meant as bytes.
        raise UserError(f"--device-memory must be a size with its unit, such as 64GiB or 80GB, not {text!r}")
    return int(size)


def _layout(recipe: Recipe, device: str) -> dict[str, Any]:
    plan = recipe.plan
    return {
        "model_name": recipe.model_name,
        "device": device,
        "world_size": plan.world_size,
        **plan.sizes,
        "pp_size": plan.pp_size,
        "attn_dp_size": plan.attn_dp_size,
        "moe_ep_size": plan.moe_ep_size,
        "embed_dp_size": plan.module_ranks // plan.embed_tp_size,
        "enable_afd": plan.enable_afd,
        "batch_size": recipe.batch_size,
        "batch_size_per_rank": recipe.requests_a_rank,
        "not_acted_on": recipe.not_acted_on(device),
        "planned_only": [],  # Programs written for an earlier release read it.
        "memory": None,
        "no_memory_reason": None,
        "ranks": [
            {"rank": rank, "groups": {name: list(group) for name, group in groups_of(plan, rank).items()}}
            for rank in range(plan.world_size)
        ],
    }


def _describe(report: dict[str, Any]) -> list[str]:
    sizes = ["world_size", "attn_dp_size", "moe_ep_size", "batch_size", "batch_size_per_rank"]
    lines = [
        f"{report['model_name'] or 'plan'} on {report['device']}: "
        + ", ".join(f"{name} {report[name]}" for name in sizes if report[name]),
        "",
        *_groups_table(report["ranks"]),
        "",
        *(_memory_table(report) if report["memory"] else [f"No memory table: {report['no_memory_reason']}"]),
    ]
    if report["not_acted_on"]:
        lines.append(f"Not acted on by this version on {report['device']}: {', '.join(report['not_acted_on'])}")
    return lines


def _groups_table(ranks: list[dict[str, Any]]) -> list[str]:
    kinds: dict[str, dict[int, list[int]]] = {}
    for rank in ranks:
        for name, group in rank["groups"].items():
            kinds.setdefault(name, {})[group[0]] = group
    rows = [["group", "size", "count", "ranks"]]
    for name, by_first in kinds.items():
        groups = list(by_first.values())
        rows.append([name, str(len(groups[0])), str(len(groups)), _elide([_ranks(group) for group in groups], " | ")])
    return _table(rows)


def _memory_table(report: dict[str, Any]) -> list[str]:
    memory = report["memory"]
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank in report["ranks"]:
        weights, cache = rank["weight_bytes"], rank["cache_bytes"]
        verdict = {True: "yes", False: "NO", None: "?"}[rank["fits"]]
        alike.setdefault((*map(_size, (weights, cache, weights + cache)), verdict), []).append(rank["rank"])
    rows = [["ranks", "weights", "cache", "total", "fits"], *([_ranks(ranks), *row] for row, ranks in alike.items())]
    if memory["usable_bytes"] is None:
        limit = "Give --device-memory to see whether they fit."
    else:
        limit = f"A rank may use {_size(memory['usable_bytes'])}: {memory['usable_from']}."
    return [
        f"{memory['model']}: {memory['weight_format']} weights; a rank's {memory['cache_dtype']} cache holds "
        f"{memory['requests']} x {memory['request_tokens']} tokens",
        *_table(rows),
        limit,
        *memory["notes"],
    ]


def _ranks(ranks: Sequence[int]) -> str:
    runs = ([rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    return _elide([f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs], ",")


def _elide(items: list[str], separator: str) -> str:
    return separator.join(items if len(items) <= 4 else [*items[:2], "...", items[-1]])


def _size(size: int) -> str:
    unit, scale = next((pair for pair in (("GiB", 1 << 30), ("MiB", 1 << 20)) if size >= pair[1]), ("KiB", 1 << 10))
    return f"{size / scale:,.1f} {unit}"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
