"""From the last hidden states of a text to one row: its embedding, or a reranker's score."""

from dataclasses import dataclass, field

from treadle.backends.operands import Rows
from treadle.config.pooling import PoolingConfig
from treadle.model.layers.kind import Builder, Declared, Forward, Transform
from treadle.model.parameters import MatrixSpec


@dataclass(frozen=True, kw_only=True)
class Pooling(Declared):
    config: PoolingConfig = field(default_factory=PoolingConfig)
    classifier: tuple[MatrixSpec, MatrixSpec] | None = None
    """A reranker's two projections of the first token, with a tanh between them."""

    @property
    def needs_all_rows(self) -> bool:
        """If not, it is given each text's last row alone."""
        return bool(self.classifier) or self.config.mode != "lasttoken"

    def build(self, builder: Builder) -> Transform:
        backend, mode = builder.backend, "cls" if self.classifier else self.config.mode
        if mode == "lasttoken":
            return lambda forward, hidden: hidden
        backend.require("pool", soft_cap=self.classifier)
        if not self.classifier:
            return lambda forward, hidden: backend.pool(forward.batch, hidden, mode)
        dense, output = map(builder.load.matrix, self.classifier)

        def score(forward: Forward, hidden: Rows) -> Rows:
            inner = backend.linear(backend.pool(forward.batch, hidden, mode), dense)
            return backend.linear(backend.soft_cap(inner, 1.0), output)

        return score
