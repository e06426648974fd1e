"""On the cpu backend a request's logits are the same bits, whatever else is going on."""

import concurrent.futures

import numpy as np
import pytest

from npu.tests import tiny
from treadle import LLM, Sampling, requests
from treadle.engine.sampler import sample
from treadle_common import host

MODELS = [(family, "int8", "auto") for family in tiny.FAMILIES]
MODELS += [("llama", "none", "float32"), ("deepseek_v3", "none", "auto")]
PROMPT = tiny.tokens(250)
PROBE = Sampling(max_new_tokens=40, temperature=1.0, top_k=50, top_p=0.95, seed=11, ignore_eos=True)
OTHERS = [tiny.tokens(length, seed=length) for length in (1, 16, 33, 130)]
OTHER = Sampling(max_new_tokens=60, temperature=1.0, seed=1, ignore_eos=True)


@pytest.fixture(scope="module", params=MODELS, ids=str)
def load(request, tmp_path_factory):
    family, quant, dtype = request.param
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), family)
    return lambda **settings: LLM(folder, quant=quant, dtype=dtype, **settings)


@pytest.fixture
def probe(monkeypatch):
    """Generates from PROMPT behind other prompts, and returns its tokens and the logits that each was drawn from."""
    seen = []

    def spy(logits, draw):
        if draw.top_k == PROBE.top_k:
            seen.append(logits.tobytes())
        return sample(logits, draw)

    def run(llm, others=()):
        seen.clear()
        return llm.generate([*others, PROMPT], [OTHER] * len(others) + [PROBE])[-1].token_ids, list(seen)

    monkeypatch.setattr(requests, "sample", spy)
    monkeypatch.setattr(host, "allowed_cpus", lambda: 8)
    return run


@pytest.mark.parametrize(
    "settings",
    [
        {"threads": 2},
        {"threads": 5},
        {"threads": 2, "max_step_tokens": 1},
        {"threads": 2, "max_step_tokens": 37},
        {"threads": 2, "exe_mode": "eager"},
    ],
    ids=str,
)
def test_batch_chunks_threads_and_mode(load, probe, settings):
    alone = probe(load(threads=1))
    assert probe(load(**settings)) == alone
    assert probe(load(**settings), OTHERS) == alone


def test_prefix_reuse(load, probe):
    llm = load(threads=2)
    first = probe(llm)
    assert probe(llm) == first
    assert llm._engine.load().reused_tokens == 240


def test_preemption(load, probe):
    alone = load(threads=2)
    page_bytes = alone._runtime.placement.cache_bytes // alone._runtime.placement.limits.pages
    llm = load(threads=2, kv_cache_bytes=24 * page_bytes, max_context=320)
    assert probe(llm, OTHERS[:3]) == probe(alone)
    assert llm._engine.load().preemptions


def test_decoding_gives_the_bits_of_prefill(load, probe):
    llm = load(threads=2)
    new, decoded = probe(llm)
    assert [row.tobytes() for row in np.asarray(llm.logits(PROMPT + new))[len(PROMPT) - 1 : -1]] == decoded


def test_callers_on_several_threads(load):
    llm = load()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: llm.generate([prompt], OTHER)[0], OTHERS))
    assert together == load().generate(OTHERS, OTHER)
