"""What the conformance suite cannot ask of every backend: buckets, padding, graphs and refusals."""

import concurrent.futures

import pytest
import torch
import triton

from npu.tests import tiny
from npu.tests.backends.conformance.targets import LIMITS, Target, step_of
from treadle import LLM, Sampling
from treadle.backends.cuda import runner
from treadle.backends.cuda.runner import Runner, buckets_for
from treadle.backends.operands import Choices, Heads, Layout, Projection
from treadle.backends.step import PAGE_SIZE, Draw, Limits, Paged
from treadle.weights.formats import Int8Weight
from treadle_common.errors import UserError

CPU = torch.device("cpu")
GPU = Target("cuda", "cuda", "bfloat16", "replay")


@pytest.mark.parametrize(
    ("tokens", "sequences", "last"), [(512, 64, [48, 64]), (512, 1, [24, 32]), (5, 5, [4, 5]), (4096, 999, [192, 256])]
)
def test_buckets_reach_a_full_batch_within_the_limits(tokens, sequences, last):
    assert buckets_for(Limits(tokens, sequences, context=64, blocks={}))[-2:] == last


def pages_of(batch):
    starts, entries = batch.tables[0]
    pages = entries[starts + batch.positions // PAGE_SIZE]
    return torch.stack([batch.token_ids, pages], dim=1).float()


def test_padding_is_cached_in_the_spare_page_whatever_the_step_before():
    seen = []
    run = Runner(lambda batch: seen.append(pages_of(batch)) or seen[-1], LIMITS, CPU, [2, 8])
    run(step_of(([1], range(8))))
    step = step_of(([7, 3], range(15, 18)), outputs=[2, 0])
    assert run(step).logits.tolist() == [[step.token_ids[2], 3], [step.token_ids[0], 7]]
    assert seen[-1][:, 1].tolist() == [7, 3, 3] + [LIMITS.blocks[Paged()]] * 5


def test_a_step_returns_logits_only_for_rows_with_no_draw():
    run = Runner(lambda batch: torch.eye(LIMITS.tokens)[batch.token_ids], LIMITS, CPU, [8])
    step = step_of(([1], range(5)), outputs=[4, 2, 1])
    step.draws = [Draw(0, 0, 1, 0), None, Draw(1, 1, 1, 0.5)]
    result = run(step)
    assert result.tokens == {0: step.token_ids[4], 2: step.token_ids[1]}
    assert result.logits.argmax(1).tolist() == [step.token_ids[2]]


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
def test_a_small_step_replays_a_graph_and_calls_no_python():
    calls = []
    run = GPU.make().prepare(lambda batch: calls.append(len(batch.token_ids)) or pages_of(batch))
    calls.clear()
    for count in (3, 32, 1, 33):
        step = step_of(([count, 2, 4], range(count)))
        assert run(step).logits[:, 0].tolist() == step.token_ids
    assert calls == [33]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gemma3_text", "qwen3_5_text"])
def test_nothing_waits_for_the_device_inside_a_step(tmp_path, monkeypatch, family):
    """A capture would fail on a wait, so this looks at what is not captured: eager steps, and the sampler."""

    def strict(function):
        def call(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    prepare = Runner.__init__
    monkeypatch.setattr(Runner, "__init__", lambda self, forward, *rest: prepare(self, strict(forward), *rest))
    monkeypatch.setattr(runner.Sampler, "__call__", strict(runner.Sampler.__call__))
    llm = LLM(tiny.write_model(tmp_path, family), device="cuda", dtype="bfloat16", quant="int8", exe_mode="eager")
    sampling = Sampling(max_new_tokens=4, temperature=1, top_p=0.9, ignore_eos=True)
    assert [len(output.token_ids) for output in llm.generate([tiny.tokens(70), [1]], sampling)] == [4, 4]


@pytest.mark.gpu
def test_a_seed_gives_the_references_tokens_from_any_thread(tmp_path):
    tiny.write_model(tmp_path)
    settings = {"quant": "none", "dtype": "float32", "max_step_tokens": 50}
    prompts = [tiny.tokens(3), tiny.tokens(70)]
    sampling = Sampling(max_new_tokens=12, temperature=0.8, top_k=20, top_p=0.9, seed=1)
    expected = LLM(tmp_path, device="cpu", backend="reference", **settings).generate(prompts, sampling)
    for backend in ("cuda", "reference"):
        llm = LLM(tmp_path, device="cuda", backend=backend, **settings)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(llm.generate, prompts, sampling).result() == expected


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
