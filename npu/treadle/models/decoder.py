"""The one decoder, written against the backend's operators."""

from treadle.backends.interface import Batch, Rows
from treadle.models.spec import AttentionSpec, FeedForwardSpec, LatentAttentionSpec, LayerSpec, MixtureSpec, Spec
from treadle.models.weights import Weights


class Decoder:
    def __init__(self, spec: Spec, weights: Weights) -> None:
        self._spec, self._backend = spec, weights.backend
        # The largest tensor goes first, while nothing else takes memory.
        self._head = weights.matrix(spec.head)
        self._embeddings = weights.table(spec.embedding)
        self._frequencies = weights.backend.vector(spec.rope.frequencies)
        self._layers = [_Layer(layer, weights) for layer in spec.layers]
        self._norm = weights.norm(spec.final_norm)

    def forward(self, batch: Batch) -> Rows:
        """The logits of the batch's output rows."""
        backend = self._backend
        hidden = backend.embed(batch, self._embeddings, self._spec.embedding_scale)
        angles = backend.rope_angles(batch, self._frequencies, self._spec.rope.magnitude)
        for layer in self._layers:
            hidden = layer(batch, hidden, angles, is_last=layer is self._layers[-1])
        return backend.linear(backend.rms_norm(hidden, self._norm), self._head)


class _Layer:
    def __init__(self, spec: LayerSpec, weights: Weights) -> None:
        attention, mlp = spec.attention, spec.feed_forward
        self._backend = weights.backend
        self._attention_norm = weights.norm(spec.attention_norm)
        self._attention = (
            _Attention(attention, weights)
            if isinstance(attention, AttentionSpec)
            else _LatentAttention(attention, weights)
        )
        self._output = weights.matrix(attention.output)
        self._feed_forward_norm = weights.norm(spec.feed_forward_norm)
        self._feed_forward = _FeedForward(mlp, weights) if isinstance(mlp, FeedForwardSpec) else _Mixture(mlp, weights)
        self._output_norms = [weights.norm(norm) for norm in spec.output_norms or ()]

    def __call__(self, batch: Batch, hidden: Rows, angles: Rows, is_last: bool) -> Rows:
        backend = self._backend
        attended = self._attention(batch, backend.rms_norm(hidden, self._attention_norm), angles)
        if is_last:
            # The other tokens have now left all that they will in the cache.
            hidden, attended = backend.output_rows(batch, hidden), backend.output_rows(batch, attended)
        if not self._output_norms:
            hidden = backend.linear(attended, self._output, residual=hidden)
            return self._feed_forward(backend.rms_norm(hidden, self._feed_forward_norm), residual=hidden)
        hidden = backend.rms_norm(backend.linear(attended, self._output), self._output_norms[0], residual=hidden)
        update = self._feed_forward(backend.rms_norm(hidden, self._feed_forward_norm), residual=None)
        return backend.rms_norm(update, self._output_norms[1], residual=hidden)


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
    def __init__(self, spec: FeedForwardSpec, weights: Weights) -> None:
        self._backend = weights.backend
        self._gated, self._down = weights.matrix(spec.gated), weights.matrix(spec.down)

    def __call__(self, x: Rows, residual: Rows | None) -> Rows:
        return self._backend.linear(self._backend.linear(x, self._gated), self._down, residual)


class _Mixture:
    def __init__(self, spec: MixtureSpec, weights: Weights) -> None:
        self._backend = weights.backend
        self._router = weights.matrix(spec.router)
        self._routing, self._bias = spec.routing, weights.vector(spec.choice_bias) if spec.choice_bias else None
        self._gated, self._down = weights.matrix(spec.experts.gated), weights.matrix(spec.experts.down)
        self._shared = spec.shared and _FeedForward(spec.shared, weights)

    def __call__(self, x: Rows, residual: Rows | None) -> Rows:
        choices = self._backend.route(self._backend.linear(x, self._router), self._routing, self._bias)
        routed = self._backend.experts(x, choices, self._gated, self._down, residual)
        return self._shared(x, routed) if self._shared else routed
