"""The one decoder: a loop over layers, which knows none of their kinds."""

from collections.abc import Callable, Mapping, Sequence

import torch

from treadle.backends.operands import Angles, Batch, Rows, RowsSpec
from treadle.config.plan import Plan
from treadle.distributed.group import Group
from treadle.model.layers.kind import Builder
from treadle.model.loading import Loader
from treadle.model.parameters import Part
from treadle.model.spec import Layer, Spec

Keep = Callable[[torch.Tensor], object]


class Decoder:
    def __init__(
        self,
        spec: Spec,
        load: Loader,
        plan: Plan | None = None,
        groups: Mapping[int, Group] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """With a plan, `spec` is one rank's slice. `Builder` explains the rest."""
        builder = Builder(load, spec.width, plan := plan or Plan(), groups or {}, dtype)
        self._spec, self._backend = spec, load.backend
        # The largest tensor goes first, while nothing else takes memory.
        self._head, self._head_ranks = load.matrix(spec.head), builder.parallel(plan.lmhead_tp_size)
        self._table, self._table_ranks = load.table(spec.embedding), builder.parallel(plan.embed_tp_size)
        self._table_rows = spec.embedding.first.rows if isinstance(spec.embedding.first, Part) else None
        self._layers = [_BuiltLayer(layer, builder) for layer in spec.layers]
        self._norm = load.norm(spec.final_norm)
        if mtp := spec.predictor:
            self._mtp_norms = [load.norm(norm) for norm in (mtp.embedding_norm, mtp.hidden_norm, mtp.final_norm)]
            self._mtp_projection, self._mtp_layer = load.matrix(mtp.projection), _BuiltLayer(mtp.layer, builder)
        if spec.logit_cap:
            load.backend.require("soft_cap")
        frequencies = (torch.tensor(rope.frequencies, dtype=torch.float32, device="cpu") for rope in builder.ropes)
        self._ropes = [
            (load.backend.vector(each), rope.magnitude) for each, rope in zip(frequencies, builder.ropes, strict=True)
        ]

    def forward(self, batch: Batch, keep: Keep | None = None) -> Rows:
        """The logits of the batch's output rows. `keep` is shown every token's final state, for `predict`."""
        hidden, angles = self._embed(batch)
        for layer in self._layers:
            hidden = layer(batch, hidden, angles, outputs_only=layer is self._layers[-1] and not keep)
        hidden = self._backend.rms_norm(hidden, self._norm)
        if keep:
            self._show(hidden, keep)
            hidden = self._backend.output_rows(batch, hidden)
        return self._logits(hidden)

    def predict(self, batch: Batch, states: Callable[[], torch.Tensor], keep: Keep) -> Rows:
        """The MTP layer: from the state before each token, and that token, the logits of the token after it."""
        backend, (embedding_norm, hidden_norm, final_norm) = self._backend, self._mtp_norms
        tokens, width = backend.limits.tokens, self._spec.width
        embedded, angles = self._embed(batch)
        (before,) = backend.apply(lambda: [states()], [], [RowsSpec(tokens, width)])
        halves = [backend.rms_norm(embedded, embedding_norm), backend.rms_norm(before, hidden_norm)]
        (joined,) = backend.apply(lambda *x: [torch.cat(x, dim=1)], halves, [RowsSpec(tokens, 2 * width)])
        hidden = self._mtp_layer(batch, backend.linear(joined, self._mtp_projection), angles, outputs_only=True)
        hidden = backend.rms_norm(hidden, final_norm)
        self._show(hidden, keep)
        return self._logits(hidden)

    def _embed(self, batch: Batch) -> tuple[Rows, list[Angles[Rows]]]:
        hidden = self._table_ranks.embed(batch, self._table, self._table_rows, self._spec.embedding_scale)
        return hidden, [self._backend.rope_angles(batch, *rope) for rope in self._ropes]

    def _show(self, hidden: Rows, keep: Keep) -> None:
        def show(rows: torch.Tensor) -> list[torch.Tensor]:
            keep(rows)
            return []

        self._backend.apply(show, [hidden], [])

    def _logits(self, hidden: Rows) -> Rows:
        backend, spec = self._backend, self._spec
        logits = self._head_ranks.column_parallel(lambda x: backend.linear(x, self._head), hidden, spec.vocabulary)
        return backend.soft_cap(logits, spec.logit_cap) if spec.logit_cap else logits


class _BuiltLayer:
    def __init__(self, layer: Layer, builder: Builder) -> None:
        load, self._backend, self._ranks = builder.load, builder.backend, builder.parallel(builder.plan.attn_tp_size)
        self._mixer_norm, self._mix = load.norm(layer.mixer_norm), layer.mixer.build(builder)
        self._output, self._padding = load.matrix(layer.mixer.output), layer.mixer.output.padding
        self._feed_forward_norm = load.norm(layer.feed_forward_norm)
        self._feed_forward = layer.feed_forward.build(builder)
        self._output_norms = [load.norm(norm) for norm in layer.output_norms or ()]

    def __call__(self, batch: Batch, hidden: Rows, angles: Sequence[Angles[Rows]], outputs_only: bool) -> Rows:
        backend = self._backend
        backend.prefetch(self._output, after=hidden)
        mixed = self._mix(batch, backend.rms_norm(hidden, self._mixer_norm), angles)
        if outputs_only:
            # The other tokens have now left all that they will in the cache.
            hidden, mixed = backend.output_rows(batch, hidden), backend.output_rows(batch, mixed)
        if not self._output_norms:
            hidden = self._ranks.row_parallel(self._project, mixed, hidden)
            return self._feed_forward(backend.rms_norm(hidden, self._feed_forward_norm), hidden)
        update = self._ranks.row_parallel(self._project, mixed, None)
        hidden = backend.rms_norm(update, self._output_norms[0], residual=hidden)
        update = self._feed_forward(backend.rms_norm(hidden, self._feed_forward_norm), None)
        return backend.rms_norm(update, self._output_norms[1], residual=hidden)

    def _project(self, mixed: Rows, residual: Rows | None) -> Rows:
        backend = self._backend
        if any(self._padding):
            padded = RowsSpec(backend.limits.tokens, self._output.layout.inputs)
            (mixed,) = backend.apply(lambda x: [torch.nn.functional.pad(x, self._padding)], [mixed], [padded])
        return backend.linear(mixed, self._output, residual)
