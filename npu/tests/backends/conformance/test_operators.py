"""Each operator against the reference backend. Inputs enter as embeddings, so that any form of rows will do."""

import dataclasses
import typing

import torch

from npu.tests.backends.conformance.targets import LIMITS, on_every_target, step_of
from treadle.backends.interface import Backend
from treadle.backends.operands import (
    Activation,
    Choices,
    Decay,
    Heads,
    LatentHeads,
    Layout,
    Norm,
    Projection,
    Routing,
    RowsSpec,
    SlotSpec,
)
from treadle.weights.formats import Int8Weight

A, B, C = [47, 3, 20, 8, 31, 12, 40], [0, 46, 9], [5, 6]
ROWS = [step_of((A, range(3))), step_of((A, range(37)), outputs=[36, 0, 17]), step_of((A, range(34)), outputs=[])]
TILES = [*ROWS, step_of((A, range(70)))]
CONVERSATION = [
    step_of((A, range(67)), (B, range(5))),
    step_of((A, range(67, 68)), (B, range(5, 33)), (C, range(15))),  # A decode beside prefills, one of them resumed.
    step_of((A, range(68, 69)), (B, range(33, 34)), (C, range(15, 16))),
    step_of((C, range(16, 19)), (A, range(69, 71))),  # Drafts, from the start of a page.
    step_of((A, range(69, 70))),  # The drafts were rejected, and still lie in the cache.
    step_of(([*A[:4], 21], range(64, 66)), outputs=[1]),  # A shared prefix.
]


def randoms(*shape, seed=0):
    """Exact in every format, so that both backends start from the same numbers."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def source(backend, width, seed=0, edit=lambda table: table):
    table = backend.table(edit(randoms(LIMITS.tokens, width, seed=seed)).to(backend.dtype))
    return lambda batch: backend.embed(batch, table)


def wanted(backend, width, seed=0):
    rows = source(backend, width, seed)
    return lambda batch: backend.output_rows(batch, rows(batch))


def norm_of(backend, width, seed=1, eps=0.05):
    return Norm(backend.vector(1 + randoms(width, seed=seed) / 4), eps)


def matrix_of(backend, layout, quantized=False, bias=False):
    layout = dataclasses.replace(layout, format=Int8Weight if quantized and not hasattr(backend, "is_oracle") else None)

    def projection(outputs, seed):
        weight = (randoms(outputs, layout.inputs, seed=seed) / layout.inputs**0.5).bfloat16().float()
        if quantized:
            weight = Int8Weight.quantize(weight)
            weight = weight if layout.format else weight.restored(layout.inputs)
        return Projection(weight, randoms(outputs, seed=seed + 1) if bias else None)

    stack = (
        [projection(outputs, 100 + 10 * index + 2 * part) for part, outputs in enumerate(layout.outputs)]
        for index in range(layout.count)
    )
    return backend.matrix(layout, stack)


@on_every_target()
def test_embed_scales_the_rows_that_it_looks_up(target):
    def build(backend):
        table = backend.table(randoms(LIMITS.tokens, 78).to(backend.dtype))
        return lambda batch: backend.output_rows(batch, backend.embed(batch, table, 2.5))

    target.check(build, ROWS)


@on_every_target("width adds", {"residual": (78, True), "wide": (4096, False)})
def test_rms_norm(target, width, adds):
    def build(backend):
        x, residual, norm = wanted(backend, width), wanted(backend, width, seed=2), norm_of(backend, width)
        return lambda batch: backend.rms_norm(x(batch), norm, residual(batch) if adds else None)

    target.check(build, ROWS)


LINEARS = {
    "joined": (Layout(inputs=128, outputs=(64, 32, 32), scale=0.6), False, False),
    "residual": (Layout(inputs=330, outputs=(45,), scale=0.6), False, True),
    "bias": (Layout(inputs=78, outputs=(40, 9), scale=1.5), True, True),
    "silu": (Layout(inputs=192, outputs=(64, 64), gate="silu"), False, False),
    "gelu": (Layout(inputs=78, outputs=(37, 37), gate="gelu", scale=0.7), True, False),
}


@on_every_target(
    "layout bias adds quantized",
    {name + "-int8" * quantized: (*case, quantized) for name, case in LINEARS.items() for quantized in (False, True)},
)
def test_linear(target, layout, bias, adds, quantized):
    def build(backend):
        x, residual = wanted(backend, layout.inputs), wanted(backend, layout.width, seed=2)
        matrix = matrix_of(backend, layout, quantized, bias)
        return lambda batch: backend.linear(x(batch), matrix, residual(batch) if adds else None)

    target.check(build, TILES, int8=quantized)


@on_every_target()
def test_linear_heads_takes_the_start_of_each_head(target):
    def build(backend):
        x, matrix = wanted(backend, 6 * 17), matrix_of(backend, Layout(inputs=11, outputs=(35,), count=6, exact=True))
        return lambda batch: backend.linear_heads(x(batch), matrix)

    target.check(build, ROWS)


@on_every_target(
    "count routing biased",
    {
        "normalized": (5, Routing(chosen=2, normalize=True), False),
        "scaled": (64, Routing(chosen=6, normalize=False, scale=16.0), False),
        "groups": (15, Routing(chosen=3, sigmoid=True, groups=5, kept_groups=2, normalize=True, scale=2.5), True),
        "deepseek": (256, Routing(chosen=8, sigmoid=True, groups=8, kept_groups=4, normalize=True, scale=2.5), True),
        "groups_of_one": (6, Routing(chosen=2, sigmoid=True, groups=6, kept_groups=3, normalize=False), True),
    },
    long=["deepseek"],
)
def test_route(target, count, routing, biased):
    def by_expert(weights, experts):
        return [weights.new_zeros(len(weights), count).scatter(1, experts.long(), weights)]

    def build(backend):
        # An exact router gives float32 logits in every format, so no two tie.
        x, router = wanted(backend, 32), matrix_of(backend, Layout(inputs=32, outputs=(count,), exact=True))
        bias = backend.vector(randoms(count, seed=3) / 4) if biased else None

        def forward(batch):
            choices = backend.route(backend.linear(x(batch), router), routing, bias)
            return backend.apply(by_expert, [choices.weights, choices.experts], [RowsSpec(LIMITS.tokens, count)])[0]

        return forward

    target.check(build, ROWS)


@on_every_target(
    "count chosen gate quantized bias",
    {
        "plain": (9, 8, "silu", False, False),
        "gelu-biases-int8": (7, 2, "gelu", True, True),
        "one_column-int8": (3, 1, "silu", True, False),
        "biases": (3, 2, "silu", False, True),
    },
    long=["plain", "gelu-biases-int8", "biases"],
)
def test_experts_follow_choices_made_elsewhere(target, count, chosen, gate, quantized, bias):
    def choose(ids):
        """The first expert gets no rows."""
        places = torch.arange(chosen, device=ids.device)
        return [(1.0 + (ids + places) % 5) / 4, (1 + (ids * ids + places) % (count - 1)).int()]

    def build(backend):
        x, residual = source(backend, 78), source(backend, 78, seed=2)
        gated = matrix_of(backend, Layout(inputs=78, outputs=(37, 37), count=count, gate=gate), quantized, bias)
        down = matrix_of(backend, Layout(inputs=37, outputs=(78,), count=count, scale=0.6), quantized, bias)
        rooms = [RowsSpec(LIMITS.tokens, chosen), RowsSpec(LIMITS.tokens, chosen, torch.int32)]

        def forward(batch):
            choices = Choices(*backend.apply(choose, [backend.token_ids(batch)], rooms))
            total = backend.experts(x(batch), choices, gated, down, residual(batch) if chosen > 1 else None)
            return backend.output_rows(batch, total)

        return forward

    target.check(build, [*ROWS, step_of((A, range(100)), (B, range(40)))], int8=quantized)


def attention(heads, normed=False, edit=lambda table: table, pairs=0, lse=False):
    def build(backend):
        qkv, cache = source(backend, (heads.queries + 2 * heads.kv) * heads.dim, edit=edit), backend.cache(heads)
        frequencies = backend.vector(100 ** -torch.linspace(0, 1, pairs or heads.dim // 2))
        norms = (norm_of(backend, heads.dim, 1, 0.05), norm_of(backend, heads.dim, 2, 0.05)) if normed else None

        def forward(batch):
            angles = backend.rope_angles(batch, frequencies, 1.1)
            queries = backend.write_cache(batch, qkv(batch), angles, cache, norms)
            return backend.output_rows(batch, backend.attend(batch, queries, cache, lse)[lse])

        return forward

    return build


@on_every_target(
    "heads normed",
    {
        "everything": (Heads(6, 2, 20, 0.25, window=37, soft_cap=3.0), True),
        "llama": (Heads(4, 1, 128, 0.15), False),
        "no_groups": (Heads(2, 2, 64, 0.125, window=21), False),
        "large_group": (Heads(17, 1, 8, 0.3), False),
    },
    long=["llama", "no_groups", "large_group"],
)
def test_attention(target, heads, normed):
    target.check(attention(heads, normed), CONVERSATION)


@on_every_target()
def test_rope_may_turn_only_the_start_of_a_head(target):
    target.check(attention(Heads(4, 2, 48, 0.2), normed=True, pairs=6), CONVERSATION[:3])


@on_every_target()
def test_attention_gives_its_log_sum_exp(target):
    target.check(attention(Heads(4, 2, 16, 0.25, window=21), lse=True), CONVERSATION[:3])


@on_every_target()
def test_attention_never_reads_a_page_that_has_left_its_window(target):
    def poison(table):
        return table.index_fill(0, torch.tensor([LIMITS.tokens - 1]), torch.nan)

    stale = step_of(([1], range(16)))
    stale.token_ids = stale.chunks[0].token_ids[:] = [LIMITS.tokens - 1] * 16
    whole, left = [0, *A[1:]], [0, 1, *A[2:]]
    steps = [step_of((whole, range(60))), step_of((left, range(60, 61))), step_of((left, range(61, 100)))]
    target.check(attention(Heads(2, 1, 16, 0.25, window=21), edit=poison), steps, unchecked=[stale])


@on_every_target()
def test_attention_never_meets_what_a_page_held_before(target):
    def poison(table):
        return table.index_fill(0, torch.tensor([LIMITS.tokens - 1]), torch.nan)

    # Page 0 too, since that is where a masked or padded entry of a table tends to point.
    stale = step_of(([0, *C], range(48)))
    stale.token_ids = stale.chunks[0].token_ids[:] = [LIMITS.tokens - 1] * 48
    steps = [step_of((C, range(5)), (A, range(28))), step_of((C, range(5, 6))), step_of((C, range(6, 18)))]
    target.check(attention(Heads(2, 1, 64, 0.125), edit=poison), steps, unchecked=[stale])


@on_every_target(
    "heads query_dim",
    {
        "awkward": (LatentHeads(6, 35, 6, 0.2, interleaved=True), 17),
        "deepseek": (LatentHeads(2, 512, 64, 0.05, interleaved=False), 192),
    },
    long=["deepseek"],
)
def test_latent_attention(target, heads, query_dim):
    def build(backend):
        widths = (heads.queries * query_dim, heads.queries * heads.rank, heads.rank + heads.rotary_dim)
        inputs = [source(backend, width, seed) for seed, width in enumerate(widths)]
        frequencies = backend.vector(100 ** -torch.linspace(0, 1, heads.rotary_dim // 2))
        cache, norm = backend.cache(heads), norm_of(backend, heads.rank)

        def forward(batch):
            angles = backend.rope_angles(batch, frequencies, 1.0)
            queries = backend.write_latent_cache(batch, *(rows(batch) for rows in inputs), angles, cache, norm)
            return backend.output_rows(batch, backend.attend(batch, queries, cache)[0])

        return forward

    target.check(build, CONVERSATION)


@on_every_target("activation dim", {"sigmoid": ("sigmoid", 0), "silu-normed": ("silu", 13)})
def test_gate(target, activation, dim):
    def build(backend):
        x, gates, norm = wanted(backend, 78), wanted(backend, 78, seed=2), norm_of(backend, dim) if dim else None
        return lambda batch: backend.gate(x(batch), gates(batch), activation, norm)

    target.check(build, ROWS)


@on_every_target()
def test_gate_heads(target):
    def build(backend):
        x, gates, bias = wanted(backend, 1050), wanted(backend, 7, seed=2), backend.vector(randoms(7))
        return lambda batch: backend.gate_heads(x(batch), gates(batch), bias)

    target.check(build, ROWS[:1])


@on_every_target("kind", {kind: (kind,) for kind in typing.get_args(Activation.__annotations__["kind"])})
def test_activate(target, kind):
    def build(backend):
        x = source(backend, 2100, edit=lambda table: 4 * table)
        return lambda batch: backend.output_rows(batch, backend.activate(x(batch), Activation(kind, 3.0, 1.7)))

    target.check(build, ROWS[:1])


@on_every_target()
def test_soft_cap(target):
    def build(backend):
        x = wanted(backend, 77)
        return lambda batch: backend.soft_cap(x(batch), 1.5)

    target.check(build, ROWS)


RECURRENCE = [
    step_of((A, range(35), [-1] * 16 + [7] + [-1] * 18 + [2]), (B, range(1), [-1, 0])),  # A snapshot on the way.
    step_of((A, range(35, 36), [2, 2]), (B, range(1, 3), [0, -1, 0])),  # In place.
    step_of((B, range(3, 6), [0, 1, 3, 4]), (A, range(36, 37), [2, 2])),  # Drafts, each to its own slot.
    step_of((B, range(5, 6), [3, 3]), (A, range(16, 20), [7, -1, -1, -1, 5])),  # One was rejected; from the snapshot.
]


def recurrence(key_heads, shape, taps):
    heads, value_dim, key_dim = shape
    width = 2 * key_heads * key_dim + heads * value_dim

    def build(backend):
        backend.require("convolve", "delta_rule")
        x, gates, weight = (
            source(backend, width),
            source(backend, 2 * heads, seed=2),
            backend.vector(randoms(taps, width)),
        )
        decay = Decay(backend.vector(-(randoms(heads, seed=3) - 2).exp()), backend.vector(randoms(heads, seed=4)))
        inputs, matrices = backend.cache(SlotSpec((taps - 1, width))), backend.cache(SlotSpec(shape))
        for cache in (inputs, matrices):
            cache.tensors[0].data.fill_(torch.nan)  # As an earlier request might have left it.

        def forward(batch):
            qkv = backend.convolve(batch, x(batch), weight, inputs)
            return backend.output_rows(batch, backend.delta_rule(batch, qkv, gates(batch), decay, matrices))

        return forward

    return build


@on_every_target("key_heads shape taps", {"awkward": (2, (4, 35, 11), 3), "qwen": (1, (2, 128, 128), 4)}, long=["qwen"])
def test_a_convolution_and_a_delta_rule(target, key_heads, shape, taps):
    target.check(recurrence(key_heads, shape, taps), RECURRENCE)


@on_every_target()
def test_an_operator_that_a_backend_lacks_runs_in_plain_torch(target, monkeypatch):
    monkeypatch.setattr(type(target.make()), "delta_rule", Backend.delta_rule)
    target.check(recurrence(1, (2, 9, 8), 4), RECURRENCE)
    (backend := target.make()).require("delta_rule")
    assert backend.fallbacks == {"delta_rule"}


@on_every_target()
def test_operators_take_what_apply_returns(target):
    def every_other(x):
        return [x.float()[:, ::2], x.float()[:, 1::2]]

    def build(backend):
        x, matrix = wanted(backend, 128), matrix_of(backend, Layout(inputs=64, outputs=(64,)))
        norm = norm_of(backend, 64)

        def forward(batch):
            even, odd = backend.apply(every_other, [x(batch)], [RowsSpec(LIMITS.tokens, 64)] * 2)
            return backend.linear(backend.rms_norm(even, norm), matrix, odd)

        return forward

    target.check(build, ROWS)


@on_every_target()
def test_two_forward_functions_take_turns_on_one_backend(target):
    backend = target.make()
    runs = [backend.prepare(wanted(backend, 16, seed)) for seed in range(2)]
    for step in (ROWS[0], step_of((B, range(4, 7))), ROWS[1]):
        for seed, run in enumerate(runs):
            expected = randoms(LIMITS.tokens, 16, seed=seed)[step.token_ids][step.output_rows]
            torch.testing.assert_close(torch.from_numpy(run(step).logits), expected)
