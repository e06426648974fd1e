"""Each operator against the reference backend. Inputs enter as embeddings, so that any form of rows will do."""

import dataclasses

import torch

from npu.tests.conformance.targets import LIMITS, on_every_target, step_of
from treadle.backends.interface import Choices, Heads, LatentHeads, Layout, Norm, Projection, Room, Routing
from treadle.quant import int8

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
    table = backend.table(edit(randoms(LIMITS.tokens, width, seed=seed)).to(backend.formats.dtype))
    return lambda batch: backend.embed(batch, table)


def wanted(backend, width, seed=0):
    rows = source(backend, width, seed)
    return lambda batch: backend.output_rows(batch, rows(batch))


def norm_of(backend, width, seed=1, eps=0.05):
    return Norm(backend.vector(1 + randoms(width, seed=seed) / 4), eps)


def matrix_of(backend, layout, quantized=False, bias=False):
    def projection(outputs, seed):
        weight = (randoms(outputs, layout.inputs, seed=seed) / layout.inputs**0.5).bfloat16().float()
        if quantized:
            weight = int8.quantize_weights(weight)
            weight = weight if backend.formats.int8 else weight.restored(layout.inputs)
        return Projection(weight, randoms(outputs, seed=seed + 1) if bias else None)

    stack = (
        [projection(outputs, 100 + 10 * index + 2 * part) for part, outputs in enumerate(layout.outputs)]
        for index in range(layout.count)
    )
    return backend.matrix(layout, stack)


@on_every_target()
def test_embed_scales_the_rows_that_it_looks_up(target):
    def build(backend):
        table = backend.table(randoms(LIMITS.tokens, 78).to(backend.formats.dtype))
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

    target.check(build, ROWS, int8=True)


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
            return backend.apply(by_expert, [choices.weights, choices.experts], [Room(LIMITS.tokens, count)])[0]

        return forward

    target.check(build, ROWS)


@on_every_target(
    "count chosen gate quantized",
    {"plain": (9, 8, "silu", False), "gelu-int8": (7, 2, "gelu", True), "one_column-int8": (3, 1, "silu", True)},
    long=["plain", "gelu-int8"],
)
def test_experts_follow_choices_made_elsewhere(target, count, chosen, gate, quantized):
    def choose(ids):
        """The first expert gets no rows."""
        places = torch.arange(chosen, device=ids.device)
        return [(1.0 + (ids + places) % 5) / 4, (1 + (ids * ids + places) % (count - 1)).int()]

    def build(backend):
        x, residual = wanted(backend, 78), wanted(backend, 78, seed=2)
        gated = matrix_of(backend, Layout(inputs=78, outputs=(37, 37), count=count, gate=gate), quantized)
        down = matrix_of(backend, Layout(inputs=37, outputs=(78,), count=count, scale=0.6), quantized)
        rooms = [Room(LIMITS.tokens, chosen), Room(LIMITS.tokens, chosen, torch.int32)]

        def forward(batch):
            choices = Choices(*backend.apply(choose, [backend.output_rows(batch, backend.token_ids(batch))], rooms))
            return backend.experts(x(batch), choices, gated, down, residual(batch) if chosen > 1 else None)

        return forward

    target.check(build, [*ROWS, step_of((A, range(100)), (B, range(40)))], int8=quantized)


def attention(heads, normed=False, edit=lambda table: table):
    def build(backend):
        qkv, cache = source(backend, (heads.queries + 2 * heads.kv) * heads.dim, edit=edit), backend.cache(heads)
        frequencies = backend.vector(100 ** -torch.linspace(0, 1, heads.dim // 2))
        norms = (norm_of(backend, heads.dim, 1, 0.05), norm_of(backend, heads.dim, 2, 0.5)) if normed else None

        def forward(batch):
            angles = backend.rope_angles(batch, frequencies, 1.1)
            return backend.output_rows(batch, backend.attention(batch, qkv(batch), angles, heads, cache, norms))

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
def test_attention_never_meets_what_a_page_held_before(target):
    def poison(table):
        return table.index_fill(0, torch.tensor([LIMITS.tokens - 1]), torch.nan)

    # Page 0 too, since that is where a masked or padded entry of a table tends to point.
    stale = dataclasses.replace(step_of(([0, *C], range(48))), token_ids=[LIMITS.tokens - 1] * 48)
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
            mixed = backend.latent_attention(batch, *(rows(batch) for rows in inputs), angles, heads, cache, norm)
            return backend.output_rows(batch, mixed)

        return forward

    target.check(build, CONVERSATION)


@on_every_target()
def test_operators_take_what_apply_returns(target):
    def every_other(x):
        return [x.float()[:, ::2], x.float()[:, 1::2]]

    def build(backend):
        x, matrix = wanted(backend, 128), matrix_of(backend, Layout(inputs=64, outputs=(64,)))
        norm = norm_of(backend, 64)

        def forward(batch):
            even, odd = backend.apply(every_other, [x(batch)], [Room(LIMITS.tokens, 64)] * 2)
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
            torch.testing.assert_close(torch.from_numpy(run(step)), expected)
