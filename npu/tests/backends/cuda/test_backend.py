"""What the conformance suite cannot ask of every backend: refusals, and offsets past 32 bits."""

import pytest
import torch
import triton

from npu.tests.backends.conformance.targets import LIMITS, Target, step_of
from treadle.backends.operands import Choices, Heads, Layout, Projection
from treadle.backends.step import PAGE_SIZE, Limits, Paged
from treadle.weights.formats import Int8Weight
from treadle_common.errors import UserError

GPU = Target("cuda", "cuda", "bfloat16", "replay")


@pytest.mark.parametrize(
    ("interpret", "target", "message"),
    [
        (False, Target("cuda", "cpu", "float32", "eager"), "needs --device cuda"),
        (True, Target("cuda", "cpu", "bfloat16", "eager"), "cannot multiply bfloat16"),
        (True, GPU, "unset it"),
    ],
)
def test_a_device_that_cannot_run_the_kernels_is_refused(monkeypatch, interpret, target, message):
    monkeypatch.setattr(triton.knobs.runtime, "interpret", interpret)
    with pytest.raises(UserError, match=message):
        target.make()


@pytest.mark.gpu
def test_a_cache_page_past_two_to_the_31_values_acts_like_the_first():
    heads = Heads(8, 8, 128, 0.1)
    pages = 2**31 // (PAGE_SIZE * 2 * heads.kv * heads.dim) + 2
    backend = GPU.make(limits=Limits(tokens=32, sequences=1, context=32, blocks={Paged(): pages}))
    table, cache = backend.table(torch.randn(LIMITS.tokens, 24 * 128)), backend.cache(heads)
    frequencies = backend.vector(torch.rand(64))

    def forward(batch):
        angles = backend.rope_angles(batch, frequencies, 1.0)
        return backend.attend(batch, backend.write_cache(batch, backend.embed(batch, table), angles, cache), cache)[0]

    run, step = backend.prepare(forward), step_of(([0, 1], range(20)))
    near = run(step).logits.copy()
    step.chunks[0].tables[0][:] = [pages - 1, pages - 2]
    assert (run(step).logits == near).all()
    assert torch.equal(cache.tensors[0][(pages - 1) * PAGE_SIZE :][:PAGE_SIZE], cache.tensors[0][:PAGE_SIZE])


@pytest.mark.gpu
def test_an_expert_past_two_to_the_31_weights_acts_like_the_first():
    backend, count = GPU.make(), 2**31 // (2048 * 2048) + 1
    weight = torch.randn(2048, 2048, device=GPU.device) / 45
    matrix = backend.matrix(
        Layout(inputs=2048, outputs=(2048,), count=count, format=Int8Weight), [[Projection(weight)]] * count
    )
    x = torch.randn(1, 2048, device=GPU.device).expand(2, -1)
    choices = Choices(x.new_ones(2, 1), torch.tensor([[0], [count - 1]], dtype=torch.int32, device=GPU.device))
    first, last = backend.experts(x, choices, matrix, matrix).float()
    assert torch.equal(first, last)
    torch.testing.assert_close(last, x[0] @ weight.T @ weight.T, atol=0.15, rtol=0)
