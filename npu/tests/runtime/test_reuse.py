"""What a conversation costs at each turn, when the model's state is recurrent or has a window."""

import pytest

from npu.tests import tiny
from treadle import LLM, Sampling

ANSWER = Sampling(max_new_tokens=45, temperature=1.0, seed=0, ignore_eos=True, logprobs=0)
FAMILIES = ["qwen3_5_text", "gemma3_text", "mistral"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {family: tiny.write_model(root / family, family, max_position_embeddings=40_000) for family in FAMILIES}


def text(length, seed):
    return "".join(chr(97 + token % 26) for token in tiny.tokens(length, seed))


def chat(llm, *contents):
    roles = ["system", *["user", "assistant"] * len(contents)]
    return llm.chat_prompt([{"role": role, "content": each} for role, each in zip(roles, contents, strict=False)])


def check(llm, folder, prompt, shared):
    """The logprobs are compared too, bit for bit."""
    (output,), (fresh,) = llm.generate([prompt], ANSWER), LLM(folder, threads=1).generate([prompt], ANSWER)
    assert (output, fresh.cached_tokens) == (fresh, 0)
    assert shared - 64 <= output.cached_tokens <= shared
    return prompt + output.token_ids


def common(first, second):
    return next(index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])


@pytest.mark.parametrize("settings", [{}, {"max_step_tokens": 37, "next_n": 3}, {"max_batch_size": 1}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_that_extends_the_last_prompt_and_answer(folders, family, settings):
    llm, said = LLM(folders[family], threads=1, **settings), []
    for turn, length in enumerate([300, 7, 150, 1]):
        said = check(llm, folders[family], said + tiny.tokens(length, turn), len(said))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_that_changes_its_last_message(folders, family):
    llm, history = LLM(folders[family], threads=1), [text(200, seed) for seed in range(3)]
    first, second = chat(llm, *history, text(700, 3)), chat(llm, *history, text(90, 4))
    llm.generate([first], ANSWER)
    check(llm, folders[family], second, common(first, second))


@pytest.mark.parametrize("kept", [100, 333, 690])
def test_a_recurrent_state_is_found_anywhere_in_the_last_message(folders, kept):
    llm = LLM(folder := folders["qwen3_5_text"], threads=1)
    first, second = (chat(llm, text(200, 0), last) for last in (text(700, 1), text(700, 1)[:kept] + "?"))
    llm.generate([first], ANSWER)
    check(llm, folder, second, common(first, second))


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_third_prompt_with_the_same_long_start(folders, family, together):
    """No token marks its end, and the first two go on alike for a little longer."""
    llm, start = LLM(folders[family], threads=1, max_batch_size=2), [token % 256 for token in tiny.tokens(1000)]
    earlier = [[*start, *[7] * 20, 256, *tiny.tokens(90, seed), 256, 256] for seed in range(2)]
    for prompts in [earlier] if together else [earlier[:1], earlier[1:]]:
        llm.generate(prompts, ANSWER)
    check(llm, folders[family], start + tiny.tokens(50, 9), len(start))


@pytest.mark.parametrize("family", ["gemma3_text", "mistral"])
def test_a_windowed_layers_memory_stops_growing(folders, family):
    def touched(length):
        llm, prompt = LLM(folders[family], max_step_tokens=64), [token % 256 for token in tiny.tokens(length)]
        llm.generate([prompt], Sampling(max_new_tokens=length // 10, ignore_eos=True))
        groups = llm._runtime.engine._schedulers[0].cache.groups
        return groups[0].pool._untouched_from

    assert touched(4000) <= touched(400) + 2 < 20


def test_a_context_far_larger_than_the_cache_runs_if_every_layer_has_a_window(folders):
    folder, prompt = folders["mistral"], tiny.tokens(3000)
    tight = LLM(folder, max_context=40_000, max_step_tokens=32, kv_cache_bytes=40_000)
    assert tight.generate([prompt], ANSWER) == LLM(folder).generate([prompt], ANSWER)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
@pytest.mark.parametrize(
    "limits", [{}, {"max_step_tokens": 20, "max_context": 200, "kv_cache_bytes": 5_000_000}], ids=str
)
def test_a_model_drafts_its_own_tokens(folders, family, limits):
    """So the draft model's state, which shares the model's blocks, is right through chunks and reuse."""
    llm = LLM(folders[family], next_n=4, draft_model_path=folders[family], **limits)
    drafter, said, guesses = llm._runtime.engine._drafter, [], []

    def draft(batch, draft=drafter.draft):
        draft(batch)
        guesses.extend(enumerate(batch[0].request.drafts, len(batch[0].request.token_ids)))

    drafter.draft = draft
    for turn in range(2):
        said += tiny.tokens(50, turn)
        (output,) = llm.generate([said], Sampling(max_new_tokens=41, temperature=1.0, seed=0, ignore_eos=True))
        said += output.token_ids
        assert len(guesses) > 20
        assert [
            (position, token) for position, token in guesses if said[position : position + 1] not in ([], [token])
        ] == []
        guesses.clear()
    assert output.cached_tokens == 80
