"""How a step is shared between many threads. thread_pool_test.cc has the pool alone."""

import os

import pytest
import torch

from npu.tests import tiny
from treadle import LLM, Sampling
from treadle.backends.cpu.library import Kernels, thread_places
from treadle_common import host


@pytest.fixture(autouse=True)
def many_cpus(monkeypatch):
    monkeypatch.setattr(host, "allowed_cpus", lambda: 64)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_64_threads_give_the_bits_of_one(tmp_path, family):
    folder, prompt = tiny.write_model(tmp_path, family), tiny.tokens(270)
    one, many = (LLM(folder, threads=threads) for threads in (1, 64))
    assert torch.equal(many.logits(prompt), one.logits(prompt))
    sampling = Sampling(max_new_tokens=8, temperature=1.0, top_p=0.9, seed=1, logprobs=1, ignore_eos=True)
    assert many.generate([prompt], sampling)[0].logprobs == one.generate([prompt], sampling)[0].logprobs


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("requests", [1, 4])
def test_a_decode_step_has_at_most_six_barriers_a_layer(tmp_path, monkeypatch, family, requests):
    counts, replay = [], Kernels.replay
    monkeypatch.setattr(Kernels, "replay", lambda *arguments: counts.append(replay(*arguments)))

    def barriers(layers):
        llm = LLM(tiny.write_model(tmp_path / str(layers), family, num_hidden_layers=layers), threads=16)
        llm.generate([tiny.tokens(9, seed) for seed in range(requests)], Sampling(max_new_tokens=3, ignore_eos=True))
        return counts[-1]

    assert 4 <= barriers(3) - barriers(2) <= 6


def test_neighbouring_threads_share_a_node():
    first, second = {0, 1, 4, 5}, {2, 3, 6, 7}
    assert thread_places(4, [first, second]) == [first, first, second, second]
    assert thread_places(3, [first, {2, 3}]) == [first, first, {2, 3}]
    assert thread_places(4, [first]) == thread_places(1, [first, second]) == thread_places(2, []) == []


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_on_two_nodes_a_worker_keeps_to_its_own(tmp_path, monkeypatch):
    folder, (first, second, *_) = tiny.write_model(tmp_path), sorted(os.sched_getaffinity(0))
    expected, before = LLM(folder, threads=1).logits([1, 2, 3]), set(os.listdir("/proc/self/task"))
    monkeypatch.setattr(host, "numa_nodes", lambda: [{first}, {second}])
    llm = LLM(folder, threads=2)
    assert {second} in [os.sched_getaffinity(int(task)) for task in set(os.listdir("/proc/self/task")) - before]
    assert torch.equal(llm.logits([1, 2, 3]), expected)
