"""How the ranks share a model. Each kind of module has its own tensor-parallel (TP) size over the same ranks."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes do not multiply: each divides `world_size`, and cuts the ranks into groups of neighbours.

    An attention group is a replica: its ranks run the same requests. A group of `moe_tp_size` holds whole experts.
    """

    world_size: int = 1
    attn_tp_size: int = 1
    dense_tp_size: int = 1
    moe_tp_size: int = 1
    shared_tp_size: int = 1
    embed_tp_size: int = 1
    lmhead_tp_size: int = 1

    @property
    def attn_dp_size(self) -> int:
        return self.world_size // self.attn_tp_size

    @property
    def moe_ep_size(self) -> int:
        return self.world_size // self.moe_tp_size

    @property
    def group_sizes(self) -> list[int]:
        """Of the groups of neighbours that exchange rows."""
        return sorted(set(vars(self).values()) - {1})
