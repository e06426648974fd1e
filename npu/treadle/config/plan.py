"""How the ranks share a model. Each kind of module has its own tensor-parallel (TP) size over the same ranks."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`pp_size` or `enable_afd` cuts the ranks into blocks of `module_ranks`, which hold different modules.

    The other sizes do not multiply: each cuts a block into groups of neighbours. A group of `attn_tp_size` or
    `kvp_size` is a replica: its ranks run the same requests. A group of `moe_tp_size` holds whole experts.
    """

    world_size: int = 1
    attn_tp_size: int = 1
    dense_tp_size: int = 1
    moe_tp_size: int = 1
    shared_tp_size: int = 1
    embed_tp_size: int = 1
    lmhead_tp_size: int = 1
    o_proj_tp_size: int = 1
    cp_size: int = 1
    kvp_size: int = 1
    pp_size: int = 1
    enable_afd: bool = False

    @property
    def module_ranks(self) -> int:
        """How many ranks hold each module."""
        return self.world_size // (self.pp_size * (1 + self.enable_afd))

    @property
    def replica_size(self) -> int:
        return self.attn_tp_size * self.kvp_size

    @property
    def replicas(self) -> int:
        return self.module_ranks // self.replica_size

    @property
    def attn_dp_size(self) -> int:
        return self.module_ranks // self.attn_tp_size

    @property
    def moe_ep_size(self) -> int:
        return self.module_ranks // self.moe_tp_size

    @property
    def guest_contexts(self) -> int:
        """How many a rank keeps room for beside its own requests, to help with other ranks' prompts."""
        return int(self.cp_size > 1)

    @property
    def sizes(self) -> dict[str, int]:
        """Of each kind of group within a block, by its key."""
        return {name: size for name, size in vars(self).items() if name not in ("world_size", "pp_size", "enable_afd")}

    @property
    def group_sizes(self) -> list[int]:
        """Of the groups of neighbours that exchange rows."""
        return sorted({self.module_ranks, *self.sizes.values()} - {1})

    def __str__(self) -> str:
        changed = (f"{name} {value}".lower() for name, value in vars(self).items() if value != getattr(Plan, name))
        return ", ".join(changed) or "one rank"
