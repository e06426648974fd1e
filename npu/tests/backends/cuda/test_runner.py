"""How the cuda backend runs steps: buckets, padding, graphs, and steps that overlap."""

import concurrent.futures
import dataclasses

import pytest
import torch

from npu.tests import tiny
from npu.tests.backends.conformance.targets import LIMITS, Target, interpreted, step_of
from treadle import LLM, Sampling
from treadle.backends.cuda.backend import CudaBackend
from treadle.backends.cuda.runner import Runner, buckets_for
from treadle.backends.step import NO_TOKEN, PAGE_SIZE, Draw, Limits, Paged, Step

GREEDY = Draw(0, 0, 1, 0)
SEEDED = Sampling(max_new_tokens=12, temperature=0.8, top_k=20, top_p=0.9, seed=1, ignore_eos=True)

on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.mark.parametrize(
    ("tokens", "sequences", "last"), [(512, 64, [48, 64]), (512, 1, [24, 32]), (5, 5, [4, 5]), (4096, 999, [192, 256])]
)
def test_buckets_reach_a_full_batch_within_the_limits(tokens, sequences, last):
    assert buckets_for(Limits(tokens, sequences, context=64, blocks={}))[-2:] == last


def pages_of(batch):
    starts, entries = batch.tables[0]
    pages = entries[starts + batch.positions // PAGE_SIZE]
    return torch.stack([batch.token_ids, pages], dim=1).float()


@interpreted
def test_padding_is_cached_in_the_spare_page_whatever_the_step_before():
    seen = []
    run = Runner(lambda batch: seen.append(pages_of(batch)) or seen[-1], LIMITS, torch.device("cpu"), [2, 8])
    run(step_of(([1], range(8))))
    step = step_of(([7, 3], range(15, 18)), outputs=[2, 0])
    assert run(step).logits.tolist() == [[step.token_ids[2], 3], [step.token_ids[0], 7]]
    assert seen[-1][:, 1].tolist() == [7, 3, 3] + [LIMITS.blocks[Paged()]] * 5


def counter(device, buckets=(2, 4)):
    """Runs a model that answers each token with the next, and 99 with NaN."""
    table = 50 * torch.eye(100, device=device).roll(1, dims=1)
    table[99] = torch.nan

    def forward(batch):
        logits = table.index_select(0, batch.token_ids)
        return logits if batch.output_rows is None else logits.index_select(0, batch.output_rows)

    return Runner(forward, LIMITS, table.device, [*buckets])


def step_with(*chunks):
    """Each chunk is its tokens, and then its draws."""
    return Step([LIMITS.padding()._replace(token_ids=token_ids, draws=draws) for token_ids, *draws in chunks])


@on_each_device
@pytest.mark.parametrize("buckets", [(), (8,)], ids=["eager", "bucket"])
def test_a_step_returns_logits_only_for_rows_with_no_draw(device, buckets):
    result = counter(device, buckets)(step_with(([3, 10], GREEDY), ([5],), ([20, 30], None, Draw(1, 0, 0.9, 0.5))))
    assert result.tokens == {0: 11, 2: 31}
    assert result.logits.argmax(1).tolist() == [21]


@on_each_device
def test_tokens_feed_the_next_step_and_outlast_it(device):
    run = counter(device)
    if device == "cuda":  # Once its kernels are loaded, the device is kept busy until all has been launched.
        run(step_with(([0] * 5, GREEDY))).rows()
        torch.cuda._sleep(10**9)
    results = [
        run(step_with(([10], GREEDY), ([5, 20], GREEDY), ([99], GREEDY))),
        run(step_with(([~1], GREEDY), ([7, 7, ~0], GREEDY), ([~2], GREEDY))),  # Too large for a bucket.
        run(step_with(([~1], GREEDY), ([~0], GREEDY))),
        run(step_with(([~1], GREEDY), ([50], None))),
        run(step_with(([~0], GREEDY), ([60], None))),
    ]
    assert device == "cpu" or not torch.cuda.current_stream().query()
    assert [[*each.tokens.values()] for each in results] == [[11, 21, NO_TOKEN], [22, 12, 1], [13, 23], [24], [25]]
    assert [each.logits.argmax(1).tolist() for each in results[3:]] == [[51], [61]]


@on_each_device
def test_overlapped_steps_give_the_references_tokens_from_any_thread(tmp_path, device):
    settings = {"quant": "none", "dtype": "float32", "max_step_tokens": 50, "threads": 1}
    folder, prompts = tiny.write_model(tmp_path), [tiny.tokens(3), tiny.tokens(70 if device == "cuda" else 1)]
    sampling = dataclasses.replace(SEEDED, max_new_tokens=40 if device == "cuda" else 3)
    reference = LLM(folder, device="cpu", backend="reference", **settings)
    stop = reference.generate(prompts[:1], sampling)[0].token_ids[-2]
    samplings = [dataclasses.replace(sampling, stop_token_ids=[stop]), sampling]
    expected = reference.generate(prompts, samplings)
    for backend in ("cuda", "reference"):
        llm = LLM(folder, device=device, backend=backend, **settings)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(llm.generate, prompts, samplings).result() == expected


@on_each_device
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text", "gpt_oss"])
def test_a_family_decodes_in_a_bucket_with_no_plain_torch(tmp_path, monkeypatch, device, family):
    """On a GPU a bucket is a graph, whose capture fails on anything that it cannot hold."""
    backends, prepare = [], CudaBackend.prepare
    monkeypatch.setattr(CudaBackend, "prepare", lambda own, forward: backends.append(own) or prepare(own, forward))
    llm = LLM(tiny.write_model(tmp_path, family), backend="cuda", device=device, quant="none", max_context=64)
    assert not backends[0].fallbacks
    assert llm._runtime.engine._run_step._replays


@pytest.mark.gpu
def test_steps_keep_their_order_when_the_caller_changes_stream():
    run = counter("cuda")
    torch.cuda._sleep(10**8)
    run(step_with(([10], GREEDY)))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert run(step_with(([~0], GREEDY))).tokens == {0: 12}


@pytest.mark.gpu
def test_a_small_step_replays_a_graph_and_calls_no_python():
    calls, backend = [], Target("cuda", "cuda", "bfloat16", "replay").make()
    run = backend.prepare(lambda batch: calls.append(len(batch.token_ids)) or pages_of(batch))
    calls.clear()
    for count in (3, 32, 1, 33):
        step = step_of(([count, 2, 4], range(count)))
        assert run(step).logits[:, 0].tolist() == step.token_ids
    assert calls == [33]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gemma3_text", "qwen3_5_text"])
def test_nothing_waits_for_the_device_while_a_step_is_launched(tmp_path, monkeypatch, family):
    """A capture would fail on a wait, so this looks at what is not captured: eager steps, and the copies."""

    def strict(runner, step, launch=Runner.__call__):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(runner, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Runner, "__call__", strict)
    llm = LLM(tiny.write_model(tmp_path, family), device="cuda", dtype="bfloat16", quant="int8", exe_mode="eager")
    samplings = [SEEDED, dataclasses.replace(SEEDED, max_new_tokens=4, logprobs=1)]
    assert [len(output.token_ids) for output in llm.generate([tiny.tokens(70), [1]], samplings)] == [12, 4]
