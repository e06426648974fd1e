"""One rank's slice of a model. The families know nothing of it: a `Spec` goes in, and a smaller one comes out."""

import math
from dataclasses import replace

from treadle.models.spec import (
    AttentionSpec,
    FeedForwardSpec,
    LatentAttentionSpec,
    LayerSpec,
    Linear,
    MatrixSpec,
    MixtureSpec,
    Part,
    Spec,
)
from treadle.parallel.plan import Plan, share
from treadle.quant.int8 import GROUP
from treadle_common.errors import UserError


def shard(spec: Spec, plan: Plan, rank: int, int8: bool) -> Spec:
    """With `int8`, which stands for any quantised format, inputs are cut only between the groups that share a scale."""
    block = GROUP if int8 else 1

    def layer(whole: LayerSpec) -> LayerSpec:
        mlp = whole.feed_forward
        return replace(
            whole,
            attention=_attention(whole.attention, plan.attn_tp_size, rank, block),
            feed_forward=_feed_forward(mlp, plan.dense_tp_size, rank, block)
            if isinstance(mlp, FeedForwardSpec)
            else _mixture(mlp, plan, rank, block),
        )

    if spec.vocabulary < max(plan.embed_tp_size, plan.lmhead_tp_size):
        raise UserError(f"embed_tp_size and lmhead_tp_size must be at most the vocabulary of {spec.vocabulary}")
    head_rows = share(spec.vocabulary, plan.lmhead_tp_size, rank)
    return replace(
        spec,
        head=spec.head if plan.lmhead_tp_size == 1 else _rows(spec.head, head_rows),
        embedding_rows=None if plan.embed_tp_size == 1 else share(spec.vocabulary, plan.embed_tp_size, rank),
        layers=[layer(whole) for whole in spec.layers],
        predictor=spec.predictor and replace(spec.predictor, layer=layer(spec.predictor.layer)),
    )


def _attention(
    spec: AttentionSpec | LatentAttentionSpec, size: int, rank: int, block: int
) -> AttentionSpec | LatentAttentionSpec:
    if size == 1:
        return spec
    total = spec.heads.queries
    if total % size:
        raise UserError(f"attn_tp_size {size} does not divide the model's {total} heads; use {_divisors(total)}")
    own, count = share(total, size, rank), total // size
    output = _columns(spec.output, _times(own, spec.output.layout.inputs // total), block, has_bias=not own.start)
    if isinstance(spec, LatentAttentionSpec):
        return replace(
            spec,
            heads=replace(spec.heads, queries=count),
            query=_rows(spec.query, _times(own, spec.query.layout.width // total)),
            query_to_latent=replace(spec.query_to_latent, stack=spec.query_to_latent.stack[own]),
            latent_to_value=replace(spec.latent_to_value, stack=spec.latent_to_value.stack[own]),
            output=output,
        )
    # A key-value head goes to every rank that has one of its queries, once for each run of equal length.
    sharers, dim = total // spec.heads.kv, spec.heads.dim
    kv = [query // sharers for query in range(own.start, own.stop, math.gcd(count, sharers))]
    queries, keys, values = spec.qkv.stack[0]
    parts = [_part(queries, _times(own, dim))]
    parts += [_part(whole, slice(head * dim, (head + 1) * dim)) for whole in (keys, values) for head in kv]
    heads = replace(spec.heads, queries=count, kv=len(kv))
    return replace(spec, heads=heads, qkv=replace(spec.qkv, stack=[parts]), output=output)


def _mixture(spec: MixtureSpec, plan: Plan, rank: int, block: int) -> MixtureSpec:
    gated, down, total = spec.experts.gated, spec.experts.down, len(spec.experts.down.stack)
    if total % plan.moe_ep_size:
        sizes = [size for size in range(1, plan.world_size + 1) if not plan.world_size % size]
        fitting = ", ".join(str(size) for size in sizes if not total % (plan.world_size // size))
        raise UserError(
            f"moe_ep_size {plan.moe_ep_size} (world_size {plan.world_size} over moe_tp_size {plan.moe_tp_size}) "
            f"does not divide the model's {total} experts; set moe_tp_size to {fitting}"
        )
    own = share(total, plan.moe_ep_size, rank // plan.moe_tp_size)
    experts = FeedForwardSpec(gated=replace(gated, stack=gated.stack[own]), down=replace(down, stack=down.stack[own]))
    return replace(
        spec,
        experts=_feed_forward(experts, plan.moe_tp_size, rank, block),
        shared=spec.shared and _feed_forward(spec.shared, plan.shared_tp_size, rank, block),
    )


def _feed_forward(spec: FeedForwardSpec, size: int, rank: int, block: int) -> FeedForwardSpec:
    if size == 1:
        return spec
    inner = spec.down.layout.inputs
    own, down = _times(share(-(-inner // block), size, rank), block), spec.down
    if own.start == own.stop:
        # There are more ranks than blocks. This one still takes part in the sum, and adds zeros.
        own, down = slice(0, block), replace(down, scale=0.0)
    own = slice(own.start, min(own.stop, inner))
    return FeedForwardSpec(gated=_rows(spec.gated, own), down=_columns(down, own, block, has_bias=not rank % size))


def _rows(matrix: MatrixSpec, rows: slice) -> MatrixSpec:
    return replace(matrix, stack=[[_part(whole, rows) for whole in parts] for parts in matrix.stack])


def _columns(matrix: MatrixSpec, own: slice, block: int, has_bias: bool) -> MatrixSpec:
    """The ranks' products are added, so only one of them has the bias. A block that two share meets zeros in each."""
    held = slice(own.start - own.start % block, min(own.stop + -own.stop % block, matrix.layout.inputs))
    stack = [
        [replace(_part(whole, slice(0, whole.shape[0])), columns=held, has_bias=has_bias) for whole in parts]
        for parts in matrix.stack
    ]
    return replace(matrix, stack=stack, padding=(own.start - held.start, held.stop - own.stop))


def _part(whole: Linear | Part, rows: slice) -> Part:
    if isinstance(whole, Linear):
        return Part(whole, rows)
    return replace(whole, rows=slice(whole.rows.start + rows.start, whole.rows.start + rows.stop))


def _times(span: slice, factor: int) -> slice:
    return slice(span.start * factor, span.stop * factor)


def _divisors(total: int) -> str:
    return ", ".join(str(size) for size in range(1, total + 1) if not total % size)
