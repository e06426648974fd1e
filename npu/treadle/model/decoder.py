"""The one decoder: a loop over layers, which knows none of their kinds."""

import functools
from collections.abc import Callable

import torch

from treadle.backends.interface import Branch
from treadle.backends.operands import Batch, Rows, RowsSpec
from treadle.distributed.peers import Peers
from treadle.distributed.pipeline import Pipeline
from treadle.model.layers.kind import Builder, Forward
from treadle.model.layers.norm import build_norm
from treadle.model.loading import Loader
from treadle.model.parameters import Part
from treadle.model.spec import Layer, Spec

Keep = Callable[[torch.Tensor], object]


class Decoder:
    def __init__(
        self, spec: Spec, load: Loader, peers: Peers | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        """With peers, `spec` is one rank's slice. `Builder` explains the rest."""
        builder = Builder(load, spec.width, peers := peers or Peers(), dtype)
        self._spec, self._backend, plan = spec, load.backend, peers.plan
        if peers.counterparts and plan.pp_size > 1:
            self._pipeline = Pipeline(peers.counterparts, load.backend, dtype)
        # The largest tensor goes first, while nothing else takes memory.
        if spec.has_head:
            self._head, self._head_ranks = load.matrix(spec.head), builder.parallel(plan.lmhead_tp_size)
        if spec.has_embedding:
            self._table, self._table_ranks = load.table(spec.embedding), builder.parallel(plan.embed_tp_size)
        self._table_rows = spec.embedding.first.rows if isinstance(spec.embedding.first, Part) else None
        self._prologue = spec.prologue and spec.prologue.build(builder)
        self._layers = [_BuiltLayer(layer, builder) for layer in spec.layers]
        self._norm = build_norm(builder, spec.final_norm)
        self._pool = spec.pooling and spec.pooling.build(builder)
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
        """The output rows' logits, or each text's pooled row. `keep` is shown every final state, for `predict`."""
        spec = self._spec
        forward, hidden = self._embed(batch) if spec.begins else self._take_over(batch)
        needs_all_rows = keep or not spec.ends or (spec.pooling and spec.pooling.needs_all_rows)
        for layer in self._layers:
            hidden = layer(forward, hidden, outputs_only=layer is self._layers[-1] and not needs_all_rows)
        if not spec.ends:
            self._pipeline.send(hidden)
            return self._backend.output_rows(batch, hidden)  # It is asked for none.
        hidden = self._norm(hidden)
        if keep:
            self._show(hidden, keep)
            hidden = self._backend.output_rows(batch, hidden)
        return self._pool(forward, hidden) if self._pool else self._logits(hidden)

    def predict(self, batch: Batch, states: Callable[[], torch.Tensor], keep: Keep) -> Rows:
        """The MTP layer: from the state before each token, and that token, the logits of the token after it."""
        backend, (embedding_norm, hidden_norm, final_norm) = self._backend, self._mtp_norms
        tokens, width = backend.limits.tokens, self._spec.width
        forward, embedded = self._embed(batch)
        (before,) = backend.apply(lambda: [states()], [], [RowsSpec(tokens, width)])
        halves = [backend.rms_norm(embedded, embedding_norm), backend.rms_norm(before, hidden_norm)]
        (joined,) = backend.apply(lambda *x: [torch.cat(x, dim=1)], halves, [RowsSpec(tokens, 2 * width)])
        hidden = self._mtp_layer(forward, backend.linear(joined, self._mtp_projection), outputs_only=True)
        hidden = backend.rms_norm(hidden, final_norm)
        self._show(hidden, keep)
        return self._logits(hidden)

    def _embed(self, batch: Batch) -> tuple[Forward, Rows]:
        hidden = self._table_ranks.embed(batch, self._table, self._table_rows, self._spec.embedding_scale)
        forward = self._start(batch)
        return forward, self._prologue(forward, hidden) if self._prologue else hidden

    def _take_over(self, batch: Batch) -> tuple[Forward, Rows]:
        """From the stage before."""
        streams = self._spec.layers[0].hyper_connections
        return self._start(batch), self._pipeline.receive(
            batch, self._spec.width * (streams[0].count if streams else 1)
        )

    def _start(self, batch: Batch) -> Forward:
        return Forward(batch, [self._backend.rope_angles(batch, *rope) for rope in self._ropes])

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
        load, self._backend, self._ranks = builder.load, builder.backend, builder.output_parallel()
        self._mix = layer.mixer and layer.mixer.build(builder)
        if layer.mixer:
            self._output, self._padding = load.matrix(layer.mixer.output), layer.mixer.output.padding
        self._feed_forward = layer.feed_forward.build(builder)
        self._epilogue = layer.epilogue and layer.epilogue.build(builder)
        self._blocks = [_Residual(layer, index, builder) for index in range(2)]

    def __call__(self, forward: Forward, hidden: Rows, outputs_only: bool) -> Rows:
        first, second = self._blocks
        if self._mix:
            self._backend.prefetch(self._output, after=hidden)
            x, *kept = first.enter(hidden)
            mixed, *kept = self._narrowed(forward, outputs_only, self._mix(forward, x), *kept)
            hidden = first.leave(functools.partial(self._ranks.row_parallel, self._project), mixed, *kept)
        else:
            (hidden,) = self._narrowed(forward, outputs_only, hidden)
        hidden = second.leave(functools.partial(self._feed_forward, forward), *second.enter(hidden))
        return self._epilogue(forward, hidden) if self._epilogue else hidden

    def _narrowed(self, forward: Forward, outputs_only: bool, *rows: Rows) -> list[Rows]:
        """The tokens whose logits are not wanted have by now left all that they will in the cache."""
        if not outputs_only:
            return list(rows)
        narrow = functools.partial(self._backend.output_rows, forward.batch)
        forward.carried = {name: narrow(each) for name, each in forward.carried.items()}
        return [narrow(each) for each in rows]

    def _project(self, mixed: Rows, residual: Rows | None) -> Rows:
        backend = self._backend
        if any(self._padding):
            padded = RowsSpec(mixed.shape[0], self._output.layout.inputs)
            (mixed,) = backend.apply(lambda x: [torch.nn.functional.pad(x, self._padding)], [mixed], [padded])
        return backend.linear(mixed, self._output, residual)


class _Residual:
    """How one of a layer's two blocks reads the hidden state, and adds to it."""

    def __init__(self, layer: Layer, index: int, builder: Builder) -> None:
        self._backend, self._is_post_norm = builder.backend, layer.post_norm
        self._norm = build_norm(builder, (layer.mixer_norm, layer.feed_forward_norm)[index])
        self._output_norm = layer.output_norms and builder.load.norm(layer.output_norms[index])
        self._hyper = layer.hyper_connections and layer.hyper_connections[index].build(builder)

    def enter(self, hidden: Rows) -> tuple[Rows, ...]:
        """The block's input, and then what `leave` needs."""
        if self._hyper:
            mixes = self._hyper[0](hidden)
            return self._norm(self._backend.read_streams(hidden, mixes, self._hyper[1])), hidden, mixes
        return hidden if self._is_post_norm else self._norm(hidden), hidden

    def leave(self, block: Branch[Rows], x: Rows, hidden: Rows, *mixes: Rows) -> Rows:
        if self._hyper:
            return self._backend.write_streams(hidden, block(x, None), mixes[0], self._hyper[1])
        if self._output_norm:
            return self._backend.rms_norm(block(x, None), self._output_norm, residual=hidden)
        return self._norm(block(x, hidden)) if self._is_post_norm else block(x, hidden)
