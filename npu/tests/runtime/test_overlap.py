"""The cpu backend, made to answer late. Its bits do not depend on the batch, so every answer must stay the same."""

import dataclasses

import pytest

from npu.tests import tiny
from npu.tests.late import LateDevice
from treadle import LLM, Sampling
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.step import Recurrent
from treadle.runtime.memory import sequence_bytes

PROMPTS = [tiny.tokens(length, seed=length) for length in (1, 16, 33, 70, 15)]
DRAWN = Sampling(max_new_tokens=50, temperature=1.0, top_k=50, top_p=0.95, seed=3, ignore_eos=True)
LIMITS = {"threads": 1, "max_context": 128, "max_step_tokens": 32}


@pytest.fixture(scope="module", params=["llama", "gemma3_text", "qwen3_5_text"], ids=["paged", "windowed", "recurrent"])
def folder(request, tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture
def both(folder, monkeypatch):
    """Loads the model twice: as it is, and late. The second comes with its device."""

    def load(**settings):
        plain, prepare, devices = LLM(folder, **LIMITS), CpuBackend.prepare, []

        def prepare_late(backend, forward):
            devices.append(LateDevice(prepare(backend, forward)))
            return devices[-1]

        with monkeypatch.context() as patch:
            patch.setattr(CpuBackend, "prepare", prepare_late)
            return plain, LLM(folder, **LIMITS | settings), devices[0]

    return load


def answers(llm, prompts, sampling):
    """What is found in the cache depends on who came before."""
    return [dataclasses.replace(output, cached_tokens=0) for output in llm.generate(prompts, sampling)]


def has_fed_tokens(device):
    return any(min(step.token_ids) < 0 for step in device.launched)


def is_idle(llm):
    engine = llm._runtime.engine
    return not engine.step() and engine.load().free_blocks == engine.load().blocks


def test_stops_and_the_turns_that_follow_them(both):
    plain, late, device = both(max_batch_size=3)
    whole = both()[0].generate(PROMPTS, DRAWN)
    stops = [dataclasses.replace(DRAWN, stop_token_ids=[each.token_ids[15 + i]]) for i, each in enumerate(whole)]
    stops[0] = dataclasses.replace(DRAWN, stop=[whole[0].text[20:23]])
    expected = answers(plain, PROMPTS, stops)
    assert {each.finish_reason for each in expected} == {"stop"}
    assert answers(late, PROMPTS, stops) == expected
    assert has_fed_tokens(device)

    turns = [[*prompt, *each.token_ids, 7] for prompt, each in zip(PROMPTS, expected, strict=True)]
    outputs = late.generate(turns, DRAWN)
    assert outputs == plain.generate(turns, DRAWN)
    assert any(each.cached_tokens for each in outputs)
    assert is_idle(late)


def test_answers_that_reach_the_end_of_the_context_in_a_full_cache(both):
    sizes = both()[0]._runtime.placement.block_bytes
    tight = sequence_bytes(sizes, 128, 32) + 10 * sizes.get(Recurrent(), 0)
    plain, late, device = both(kv_cache_bytes=tight, max_batch_size=3)
    sampling = dataclasses.replace(DRAWN, max_new_tokens=200)
    stream, expected = late.stream(PROMPTS[:4], sampling), answers(plain, PROMPTS, sampling)
    pieces = [next(stream) for _ in range(30)]
    assert answers(late, PROMPTS[4:], sampling) == expected[4:]  # A second call takes a place from the first.
    outputs = {piece.index: piece.output for piece in [*pieces, *stream]}
    assert [outputs[index].token_ids for index in range(4)] == [each.token_ids for each in expected[:4]]
    assert late._runtime.engine.load().preemptions
    assert has_fed_tokens(device)
    assert is_idle(late)


def test_grammars_penalties_and_logprobs_among_plain_requests(both):
    plain, late, device = both()
    samplings = [
        DRAWN,
        Sampling(max_new_tokens=20, temperature=2.0, seed=1, regex=r"(yes|no), \[[0-9]{2,4}\]"),
        dataclasses.replace(DRAWN, max_new_tokens=12, repetition_penalty=1.3),
        dataclasses.replace(DRAWN, max_new_tokens=9, logprobs=3),
        Sampling(max_new_tokens=60),
    ]
    assert answers(late, PROMPTS, samplings) == answers(plain, PROMPTS, samplings)
    assert has_fed_tokens(device)
    assert late.logits(PROMPTS[3]).equal(plain.logits(PROMPTS[3]))


def test_a_stream_that_is_closed_with_a_step_under_way_harms_no_other(both):
    plain, late, _ = both()
    closed, kept = late.stream(PROMPTS[:2], DRAWN), late.stream(PROMPTS[2:3], DRAWN)
    for _ in range(18):
        next(closed), next(kept)
    closed.close()
    assert [*kept][-1].output == plain.generate(PROMPTS[2:3], DRAWN)[0]
    assert answers(late, PROMPTS, DRAWN) == answers(plain, PROMPTS, DRAWN)
    assert is_idle(late)


def test_drafts(both, folder):
    plain, late, _ = both(next_n=3, draft_model_path=folder)
    assert answers(late, PROMPTS, DRAWN) == answers(plain, PROMPTS, DRAWN)
    assert late._runtime.engine.accepted
