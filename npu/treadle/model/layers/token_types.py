"""BERT's input: each token's embedding, plus vectors for its position and for its text in a pair, normed."""

from dataclasses import dataclass

from treadle.backends.operands import Rows
from treadle.model.layers.kind import Builder, Forward, Stage, Transform
from treadle.model.layers.learned_positions import LearnedPositions
from treadle.model.layers.norm import LayerNorm, build_norm
from treadle.model.parameters import VectorSpec


@dataclass(frozen=True, kw_only=True)
class TokenTypes(Stage):
    table: VectorSpec
    """`[types, width]`"""
    positions: LearnedPositions
    norm: LayerNorm

    def build(self, builder: Builder) -> Transform:
        backend, table = builder.backend, builder.load.vector(self.table)
        add_positions, norm = self.positions.build(builder), build_norm(builder, self.norm)
        backend.require("embed_types", "scale")

        def embed(forward: Forward, hidden: Rows) -> Rows:
            return norm(add_positions(forward, backend.scale(backend.embed_types(forward.batch, table), 1.0, hidden)))

        return embed
