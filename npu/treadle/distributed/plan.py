"""Which ranks work together on each module, and what each takes."""

from treadle.config.recipe.recipe import Recipe
from treadle.config.recipe.rules import tp_sizes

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


def holds_experts_only(recipe: Recipe, rank: int) -> bool:
    """With `enable_afd`, the upper half of the ranks hold the experts, and the lower half all else."""
    return rank >= recipe.module_ranks


def groups_of(recipe: Recipe, rank: int) -> dict[str, range]:
    """A TP group is of neighbours. A DP or EP group takes the same place in each TP group."""
    first = rank - rank % recipe.module_ranks
    groups = {}
    for key, size in tp_sizes(recipe).items():
        name = key.removesuffix("_size")
        if size > 1 or name not in _UNLESS_ONE:
            groups[name] = group_of(rank, size)
        if name in _ACROSS:
            groups[_ACROSS[name]] = range(first + rank % size, first + recipe.module_ranks, size)
    if not recipe.enable_afd:
        return groups
    experts = holds_experts_only(recipe, rank)
    return {name: group for name, group in groups.items() if (name in _EXPERT_GROUPS) == experts}
