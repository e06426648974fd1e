"""On the cpu backend a request's logits are the same bits, whatever else is going on."""

import concurrent.futures
import itertools

import numpy as np
import pytest

from npu.tests import tiny
from treadle import LLM, Sampling
from treadle.backends.cpu.sampling import Sampler
from treadle.backends.step import Recurrent, Result
from treadle.engine.sampling.sampler import sample
from treadle.runtime import requests
from treadle.runtime.memory import sequence_bytes
from treadle_common import host

MODELS = [(family, "int8", "auto") for family in tiny.FAMILIES]
MODELS += [("llama", "none", "float32"), ("deepseek_v3", "none", "auto")]
MODELS += [pytest.param((family, "int8", "auto"), marks=pytest.mark.slow) for family in tiny.MORE_FAMILIES]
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

    monkeypatch.setattr(Sampler, "result", lambda self, draws: Result(self._logits[: len(draws)]))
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


@pytest.mark.parametrize("family", tiny.MORE_FAMILIES)
def test_other_company_chunks_and_threads_with_drafts_and_reuse_at_once(tmp_path, probe, family):
    alone = probe(LLM(tiny.write_model(tmp_path, family), threads=1))
    llm = LLM(tmp_path, threads=2, max_step_tokens=37, next_n=3)
    draft_mostly_right(llm, alone[0])
    assert probe(llm, OTHERS[:3]) == probe(llm) == alone
    assert llm._runtime.engine.load().reused_tokens == 240


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v32", "glm_moe_dsa"])
def test_drafts_of_an_mtp_layer(tmp_path, probe, family):
    llm = LLM(tiny.write_model(tmp_path, family, num_nextn_predict_layers=1), threads=2, next_n=2, drafter="mtp")
    assert probe(llm, OTHERS[:3]) == probe(LLM(tmp_path, threads=1))
    assert llm._runtime.engine.drafted


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.MORE_FAMILIES)
def test_drafts_of_a_model_of_the_same_family(tmp_path, probe, family):
    llm = LLM(tiny.write_model(tmp_path, family), threads=2, next_n=3, draft_model_path=tmp_path)
    assert probe(llm, OTHERS[:3]) == probe(LLM(tmp_path, threads=1))
    assert llm._runtime.engine.accepted


def test_prefix_reuse(load, probe):
    llm = load(threads=2)
    first = probe(llm)
    assert probe(llm) == first
    assert llm._runtime.engine.load().reused_tokens == 240


def test_preemption(load, probe):
    llm = load(threads=2)
    alone, (scheduler,) = probe(load(threads=2)), llm._runtime.engine._schedulers
    schedule, steps = scheduler.schedule, itertools.count(1)

    def preempting():
        """What a full cache does, whatever the kinds of state."""
        if next(steps) % 7 == 0 and scheduler.running:
            scheduler._preempt(scheduler._victim())
        return schedule()

    scheduler.schedule = preempting
    assert probe(llm, OTHERS[:3]) == alone
    assert llm._runtime.engine.load().preemptions > 3


def test_a_full_cache(load, probe):
    alone = load(threads=2)
    sizes = alone._runtime.placement.block_bytes
    # The least that holds one context, and slots for a second request.
    tight = sequence_bytes(sizes, 320, 64) + 2 * sizes.get(Recurrent(), 0)
    llm = load(threads=2, kv_cache_bytes=tight, max_context=320, max_step_tokens=64)
    assert probe(llm, [OTHERS[3], *OTHERS[:3]]) == probe(alone)


def draft_mostly_right(llm, answer):
    right = PROMPT + answer

    def draft(batch):
        for request, _, room, _ in batch:
            ahead = enumerate(right[len(request.token_ids) :][:room], len(request.token_ids))
            request.drafts = [(token + (position % 7 == 0)) % tiny.VOCABULARY for position, token in ahead]

    llm._runtime.engine._drafter.draft = draft


def test_drafts_that_are_right_and_wrong(load, probe):
    plain, llm = probe(load(threads=2)), load(threads=2, next_n=3)
    draft_mostly_right(llm, plain[0])
    assert probe(llm) == plain
    assert 0 < llm._runtime.engine.accepted < llm._runtime.engine.drafted


def test_decoding_gives_the_bits_of_prefill(load, probe):
    llm = load(threads=2)
    new, decoded = probe(llm)
    assert [row.tobytes() for row in np.asarray(llm.logits(PROMPT + new))[len(PROMPT) - 1 : -1]] == decoded


def test_callers_on_several_threads(load):
    llm = load()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: llm.generate([prompt], OTHER)[0], OTHERS))
    assert together == load().generate(OTHERS, OTHER)
