"""The groups that one rank belongs to under a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from treadle.backends.step import Limits
from treadle.config.plan import Plan
from treadle.distributed.context_parallel import ContextParallel
from treadle.distributed.group import Group
from treadle.distributed.kv_parallel import KvParallel
from treadle.distributed.micro_batches import MicroBatches
from treadle.distributed.plan import counterparts
from treadle.distributed.ranks import Ranks
from treadle.distributed.shared_cache import SharedCache


@dataclass(frozen=True)
class Peers:
    """As it stands, of a rank on its own."""

    plan: Plan = field(default_factory=Plan)
    groups: Mapping[int, Group] = field(default_factory=dict)
    """Of neighbours, one for each size above 1."""
    counterparts: Group | None = None
    """Under `pp_size` or `enable_afd`."""
    shared_cache: SharedCache | None = None
    micro_batches: MicroBatches = field(default_factory=lambda: MicroBatches(torch.device("cpu")))


def join_peers(ranks: Ranks, plan: Plan, device: torch.device, limits: Limits) -> Peers:
    micro_batches = MicroBatches(device)
    # Under `enable_afd`, micro-batches change places only at the experts, or they would reach them together.
    groups, across = ranks.groups(plan, device, _carry_on if plan.enable_afd else micro_batches.pause), None
    if plan.module_ranks < plan.world_size:
        across = ranks.group([counterparts(plan, rank) for rank in range(plan.module_ranks)], device, _carry_on)
    shared_cache: SharedCache | None = None
    if plan.cp_size > 1:
        shared_cache = ContextParallel(groups[plan.cp_size], limits, plan.replicas)
    elif plan.kvp_size > 1:
        shared_cache = KvParallel(groups[plan.kvp_size], limits)
    return Peers(plan, groups, across, shared_cache, micro_batches)


def _carry_on() -> None:
    pass
