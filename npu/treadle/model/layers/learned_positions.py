"""A learned vector for each position, added to each token's embedding."""

from dataclasses import dataclass

from treadle.model.layers.kind import Builder, Stage, Transform
from treadle.model.parameters import VectorSpec
from treadle_common.errors import UserError


@dataclass(frozen=True, kw_only=True)
class LearnedPositions(Stage):
    table: VectorSpec
    """`[context, width]`"""

    def build(self, builder: Builder) -> Transform:
        backend, table = builder.backend, builder.load.vector(self.table)
        if backend.limits.context > len(table):  # A draft model runs in its target's context.
            raise UserError(f"{self.table.name} has only {len(table)} positions; set --max-context to that or less")
        backend.require("scale")
        return lambda forward, hidden: backend.scale(backend.embed_positions(forward.batch, table), 1.0, hidden)
