"""What must hold between a recipe's keys. Each error names the keys, their values, and values that would work."""

import math
from collections.abc import Iterable, Mapping

from treadle.config.plan import Plan
from treadle.config.recipe.recipe import Recipe
from treadle_common.errors import UserError

_AFD = "enable_afd's"

DERIVED_FROM = {
    "attn_dp_size": "attn_tp_size",
    "moe_dp_size": "moe_tp_size",
    "moe_ep_size": "moe_tp_size",
    "embed_dp_size": "embed_tp_size",
}
"""Each of these is the number of ranks over a TP size."""


def check(recipe: Recipe, stated_derived: Mapping[str, int], is_flat: bool) -> None:
    plan = recipe.plan
    _check_blocks(plan)
    for name, stated in stated_derived.items():
        _check_derived(plan.module_ranks, name, stated, plan.sizes[DERIVED_FROM[name]])
    _check_attention(recipe, is_flat)
    _check_batch(recipe)
    _check_switches(recipe)


def require_divisors(ranks: int, sizes: Mapping[str, int], described: str | None = None) -> None:
    if wrong := [f"{name} {size}" for name, size in sizes.items() if ranks % size]:
        raise UserError(
            f"{_join(wrong, 'and')} must divide {described or f'world_size {ranks}'}; use {_divisors(ranks)}"
        )


def require_even_batch(batch_size: int, ranks: int, sizes: Mapping[str, int]) -> None:
    """Each group of ranks that run the same requests must get as many as the others."""
    sharing = {"attn_tp_size": sizes.get("attn_tp_size", 1)}
    sharing |= {name: sizes[name] for name in ("cp_size", "kvp_size", "pp_size", _AFD) if sizes.get(name, 1) > 1}
    groups = max(ranks // math.prod(sharing.values()), 1)
    if batch_size % groups:
        below = batch_size // groups * groups
        name = "attn_dp_size " if list(sharing) == ["attn_tp_size"] else ""
        origin = " / ".join([f"world_size {ranks}", *(f"{key} {size}" for key, size in sharing.items())])
        raise UserError(
            f"batch_size {batch_size} must be a multiple of {name}{groups} ({origin}); "
            f"use {_join(filter(None, (below, below + groups)), 'or')}"
        )


def _check_blocks(plan: Plan) -> None:
    world, described = plan.world_size, None
    if plan.enable_afd:
        if world % 2:
            raise UserError(
                f"enable_afd halves the ranks, so world_size must be even, such as {world + 1}, not {world}"
            )
        _require("enable_afd true", pp_size=(plan.pp_size, 1))
        described = f"{plan.module_ranks}, the half of world_size {world} that enable_afd leaves"
    elif plan.pp_size > 1:
        require_divisors(world, {"pp_size": plan.pp_size})
        described = f"{plan.module_ranks}, the ranks of a stage (world_size {world} / pp_size {plan.pp_size})"
    require_divisors(plan.module_ranks, plan.sizes, described)


def _check_derived(ranks: int, name: str, stated: int, tp_size: int) -> None:
    if stated != ranks // tp_size:
        source = DERIVED_FROM[name]
        other = "" if ranks % stated else f", or set {source} to {ranks // stated}"
        raise UserError(
            f"{name} {stated} conflicts with {source} {tp_size}, which makes it {ranks // tp_size} on {ranks} ranks; "
            f"leave {name} out{other}"
        )


def _check_attention(recipe: Recipe, is_flat: bool) -> None:
    plan = recipe.plan
    attn_tp, cp, kvp, o_proj = plan.attn_tp_size, plan.cp_size, plan.kvp_size, plan.o_proj_tp_size
    if cp > 1:
        if not is_flat and cp != plan.module_ranks:
            raise UserError(
                f"cp_size {cp} must be 1 or {plan.module_ranks}, all the ranks that hold a layer's attention"
            )
        _require(f"cp_size {cp}", attn_tp_size=(attn_tp, 1))
    if kvp > 1:
        _require(
            f"kvp_size {kvp}",
            attn_tp_size=(attn_tp, 1),
            cp_size=(cp, 1),
            next_n=(recipe.next_n or 0, 0),
            o_proj_tp_size=(o_proj, kvp),
        )
    if attn_tp > 1 and o_proj not in (1, attn_tp):
        raise UserError(f"with attn_tp_size {attn_tp}, o_proj_tp_size must be 1 or {attn_tp}, not {o_proj}")


def _check_batch(recipe: Recipe) -> None:
    plan, group = recipe.plan, recipe.switches.get("offline_prefill_dp_group_size", 1)
    assert isinstance(group, int)
    require_divisors(plan.world_size, {"offline_prefill_dp_group_size": group})
    if recipe.batch_size is None:
        return
    require_even_batch(recipe.batch_size, plan.world_size, vars(plan) | {_AFD: 1 + plan.enable_afd})
    request_groups = plan.replicas // plan.cp_size
    if (each := recipe.batch_size // request_groups) % group:
        raise UserError(
            f"offline_prefill_dp_group_size {group} must divide the {each} requests that batch_size "
            f"{recipe.batch_size} gives a rank; use 1, or a batch_size such as {group * request_groups}"
        )
    if recipe.micro_batch_mode and recipe.batch_size < 2:
        raise UserError(
            f"micro_batch_mode {recipe.micro_batch_mode} cuts a batch in two, so batch_size must be 2 or more, not 1"
        )


def _check_switches(recipe: Recipe) -> None:
    plan, switches = recipe.plan, recipe.switches
    if recipe.micro_batch_mode == 1:
        _require("micro_batch_mode 1", attn_tp_size=(plan.attn_tp_size, 1), moe_tp_size=(plan.moe_tp_size, 1))
    if switches.get("enable_limit_core") and switches.get("enable_multi_streams"):
        _require("enable_limit_core true", enable_pypto=(bool(switches.get("enable_pypto")), False))


def _require(cause: str, **actual_and_needed: tuple[int, int]) -> None:
    wrong = [
        f"{name} {needed} (not {actual})".lower()
        for name, (actual, needed) in actual_and_needed.items()
        if actual != needed
    ]
    if wrong:
        raise UserError(f"{cause} needs {_join(wrong, 'and')}")


def _divisors(number: int) -> str:
    return _join((size for size in range(1, number + 1) if number % size == 0), "or")


def _join(items: Iterable[object], word: str) -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} {word} {last}" if first else last
