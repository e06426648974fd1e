"""Which ranks work together on each module, and what each takes."""

from treadle.config.plan import Plan

_ACROSS = {"attn_tp": "attn_dp", "moe_tp": "moe_ep"}
_UNLESS_ONE = ("o_proj_tp", "cp", "kvp")
_EXPERT_GROUPS = ("moe_tp", "moe_ep", "shared_tp")


def group_of(rank: int, size: int) -> range:
    """The ranks with which `rank` shares a module of that TP size."""
    return range(rank - rank % size, rank - rank % size + size)


def share(total: int, size: int, rank: int) -> slice:
    """What `rank` takes of `total` things that its group of `size` shares. The first ranks may take one more."""
    index, (each, spare) = rank % size, divmod(total, size)
    return slice(index * each + min(index, spare), (index + 1) * each + min(index + 1, spare))


def holds_experts_only(plan: Plan, rank: int) -> bool:
    """With `enable_afd`, the upper half of the ranks hold the experts, and the lower half all else."""
    return plan.enable_afd and rank >= plan.module_ranks


def head_ranks(plan: Plan) -> range:
    """Those that hold the model's end, and so have its answers."""
    first = (plan.pp_size - 1) * plan.module_ranks
    return range(first, first + plan.module_ranks)


def counterparts(plan: Plan, rank: int) -> range:
    """The ranks with the same place in each stage, or in each half, which run the same requests."""
    return range(rank % plan.module_ranks, plan.world_size, plan.module_ranks)


def groups_of(plan: Plan, rank: int) -> dict[str, range]:
    """A TP group is of neighbours. A DP or EP group takes the same place in each TP group."""
    first = rank - rank % plan.module_ranks
    groups = {}
    for key, size in plan.sizes.items():
        name = key.removesuffix("_size")
        if size > 1 or name not in _UNLESS_ONE:
            groups[name] = group_of(rank, size)
        if name in _ACROSS:
            groups[_ACROSS[name]] = range(first + rank % size, first + plan.module_ranks, size)
    if plan.pp_size > 1:
        groups["pp"] = counterparts(plan, rank)
    if not plan.enable_afd:
        return groups
    experts = holds_experts_only(plan, rank)
    return {name: group for name, group in groups.items() if (name in _EXPERT_GROUPS) == experts}
