"""The one decoder, written against the backend's operators."""

from collections.abc import Callable

import torch

from treadle.backends.interface import Batch, Choices, Room, Rows
from treadle.models.spec import AttentionSpec, FeedForwardSpec, LatentAttentionSpec, LayerSpec, MixtureSpec, Spec
from treadle.models.weights import Weights
from treadle.parallel.plan import Plan
from treadle.parallel.teams import Team, Teams


class Decoder:
    def __init__(self, spec: Spec, weights: Weights, teams: Teams | None = None) -> None:
        """With `teams`, `spec` is one rank's slice."""
        self._spec, self._backend = spec, weights.backend
        self._teams = teams = teams or Teams(Plan(), {}, weights.backend, spec.width)
        # The largest tensor goes first, while nothing else takes memory.
        self._head = weights.matrix(spec.head)
        self._embeddings = weights.table(spec)
        self._frequencies = weights.backend.vector(spec.rope.frequencies)
        self._layers = [_Layer(layer, weights, teams) for layer in spec.layers]
        self._norm = weights.norm(spec.final_norm)
        if mtp := spec.predictor:
            self._mtp_norms = [weights.norm(norm) for norm in (mtp.embedding_norm, mtp.hidden_norm, mtp.final_norm)]
            self._mtp_projection, self._mtp_layer = weights.matrix(mtp.projection), _Layer(mtp.layer, weights, teams)

    def forward(self, batch: Batch, keep: Callable[[torch.Tensor], None] | None = None) -> Rows:
        """The logits of the batch's output rows. `keep` is shown every token's final state, for `predict`."""
        hidden, angles = self._embed(batch)
        for layer in self._layers:
            hidden = layer(batch, hidden, angles, outputs_only=layer is self._layers[-1] and not keep)
        hidden = self._backend.rms_norm(hidden, self._norm)
        if keep:
            self._show(hidden, keep)
            hidden = self._backend.output_rows(batch, hidden)
        return self._logits(hidden)

    def predict(self, batch: Batch, states: Callable[[], torch.Tensor], keep: Callable[[torch.Tensor], None]) -> Rows:
        """The MTP layer: from the state before each token, and that token, the logits of the token after it."""
        backend, (embedding_norm, hidden_norm, final_norm) = self._backend, self._mtp_norms
        room = Room(backend.limits.tokens, self._spec.width)
        embedded, angles = self._embed(batch)
        (before,) = backend.apply(lambda: [states()], [], [room])
        halves = [backend.rms_norm(embedded, embedding_norm), backend.rms_norm(before, hidden_norm)]
        (joined,) = backend.apply(lambda *x: [torch.cat(x, dim=1)], halves, [Room(room.most_rows, 2 * room.width)])
        hidden = self._mtp_layer(batch, backend.linear(joined, self._mtp_projection), angles, outputs_only=True)
        hidden = backend.rms_norm(hidden, final_norm)
        self._show(hidden, keep)
        return self._logits(hidden)

    def _embed(self, batch: Batch) -> tuple[Rows, Rows]:
        spec = self._spec
        hidden = self._teams.embedding.embed(batch, self._embeddings, spec.embedding_rows, spec.embedding_scale)
        return hidden, self._backend.rope_angles(batch, self._frequencies, spec.rope.magnitude)

    def _show(self, hidden: Rows, keep: Callable[[torch.Tensor], None]) -> None:
        def show(rows: torch.Tensor) -> list[torch.Tensor]:
            keep(rows)
            return []

        self._backend.apply(show, [hidden], [])

    def _logits(self, hidden: Rows) -> Rows:
        return self._teams.head.side_by_side(
            lambda x: self._backend.linear(x, self._head), hidden, self._spec.vocabulary
        )


class _Layer:
    def __init__(self, spec: LayerSpec, weights: Weights, teams: Teams) -> None:
        attention, mlp = spec.attention, spec.feed_forward
        self._backend, self._team = weights.backend, teams.attention
        self._attention_norm = weights.norm(spec.attention_norm)
        self._attention = (
            _Attention(attention, weights)
            if isinstance(attention, AttentionSpec)
            else _LatentAttention(attention, weights)
        )
        self._output, self._padding = weights.matrix(attention.output), attention.output.padding
        self._feed_forward_norm = weights.norm(spec.feed_forward_norm)
        self._feed_forward = (
            _FeedForward(mlp, weights, teams.dense)
            if isinstance(mlp, FeedForwardSpec)
            else _Mixture(mlp, weights, teams)
        )
        self._output_norms = [weights.norm(norm) for norm in spec.output_norms or ()]

    def __call__(self, batch: Batch, hidden: Rows, angles: Rows, outputs_only: bool) -> Rows:
        backend = self._backend
        backend.prefetch(self._output, after=hidden)
        attended = self._attention(batch, backend.rms_norm(hidden, self._attention_norm), angles)
        if outputs_only:
            # The other tokens have now left all that they will in the cache.
            hidden, attended = backend.output_rows(batch, hidden), backend.output_rows(batch, attended)
        if not self._output_norms:
            hidden = self._team.add_up(self._project, attended, hidden)
            return self._feed_forward(backend.rms_norm(hidden, self._feed_forward_norm), residual=hidden)
        update = self._team.add_up(self._project, attended, None)
        hidden = backend.rms_norm(update, self._output_norms[0], residual=hidden)
        update = self._feed_forward(backend.rms_norm(hidden, self._feed_forward_norm), residual=None)
        return backend.rms_norm(update, self._output_norms[1], residual=hidden)

    def _project(self, attended: Rows, residual: Rows | None) -> Rows:
        backend = self._backend
        if any(self._padding):
            room = Room(backend.limits.tokens, self._output.layout.inputs)
            (attended,) = backend.apply(lambda x: [torch.nn.functional.pad(x, self._padding)], [attended], [room])
        return backend.linear(attended, self._output, residual)


class _Attention:
    def __init__(self, spec: AttentionSpec, weights: Weights) -> None:
        self._backend, self._heads = weights.backend, spec.heads
        self._qkv = weights.matrix(spec.qkv)
        self._norms = spec.head_norms and (weights.norm(spec.head_norms[0]), weights.norm(spec.head_norms[1]))
        self._cache = weights.backend.cache(spec.heads)

    def __call__(self, batch: Batch, x: Rows, angles: Rows) -> Rows:
        qkv = self._backend.linear(x, self._qkv)
        return self._backend.attention(batch, qkv, angles, self._heads, self._cache, self._norms)


class _LatentAttention:
    """Attends among the latents themselves, in prefill as in decode, so that both add in the same order."""

    def __init__(self, spec: LatentAttentionSpec, weights: Weights) -> None:
        self._backend, self._heads = weights.backend, spec.heads
        compression = spec.query_compression
        self._compression = compression and (weights.matrix(compression[0]), weights.norm(compression[1]))
        self._query = weights.matrix(spec.query)
        self._latent, self._norm = weights.matrix(spec.latent), weights.norm(spec.latent_norm)
        self._query_to_latent = weights.matrix(spec.query_to_latent)
        self._latent_to_value = weights.matrix(spec.latent_to_value)
        self._cache = weights.backend.cache(spec.heads)

    def __call__(self, batch: Batch, x: Rows, angles: Rows) -> Rows:
        backend = self._backend
        latents = backend.linear(x, self._latent)
        if self._compression:
            x = backend.rms_norm(backend.linear(x, self._compression[0]), self._compression[1])
        queries = backend.linear(x, self._query)
        absorbed = backend.linear_heads(queries, self._query_to_latent)
        mixed = backend.latent_attention(
            batch, queries, absorbed, latents, angles, self._heads, self._cache, self._norm
        )
        return backend.linear_heads(mixed, self._latent_to_value)


class _FeedForward:
    def __init__(self, spec: FeedForwardSpec, weights: Weights, team: Team) -> None:
        self._backend, self._team = weights.backend, team
        self._gated, self._down = weights.matrix(spec.gated), weights.matrix(spec.down)

    def __call__(self, x: Rows, residual: Rows | None) -> Rows:
        return self._team.add_up(self._slice, x, residual)

    def _slice(self, x: Rows, residual: Rows | None) -> Rows:
        return self._backend.linear(self._backend.linear(x, self._gated), self._down, residual)


class _Mixture:
    def __init__(self, spec: MixtureSpec, weights: Weights, teams: Teams) -> None:
        self._backend, self._teams = weights.backend, teams
        self._router = weights.matrix(spec.router)
        self._routing, self._bias = spec.routing, weights.vector(spec.choice_bias) if spec.choice_bias else None
        self._gated, self._down = weights.matrix(spec.experts.gated), weights.matrix(spec.experts.down)
        self._shared = spec.shared and _FeedForward(spec.shared, weights, teams.shared)

    def __call__(self, x: Rows, residual: Rows | None) -> Rows:
        if self._shared:
            return self._backend.branches(x, self._routed, self._shared, residual)
        return self._routed(x, residual)

    def _routed(self, x: Rows, residual: Rows | None) -> Rows:
        if dispatcher := self._teams.dispatcher:
            held, chosen = self._down.layout.count, self._routing.chosen
            return dispatcher.run(self._experts, held, chosen, x, self._route(x), residual)
        return self._teams.experts.add_up(lambda x, onto: self._experts(x, self._route(x), onto), x, residual)

    def _route(self, x: Rows) -> Choices:
        return self._backend.route(self._backend.linear(x, self._router), self._routing, self._bias)

    def _experts(self, x: Rows, choices: Choices, residual: Rows | None = None) -> Rows:
        return self._backend.experts(x, choices, self._gated, self._down, residual)
