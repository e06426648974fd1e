import json
import logging

import pytest
import torch

from npu.tests import tiny
from treadle import LLM, Sampling, UserError
from treadle_common import host
from treadle_common.errors import TreadleError

LONG = Sampling(max_new_tokens=30, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, max_context=64)


def test_text_and_ids_are_the_same_prompt(llm):
    from_text, from_ids = llm.generate(["héllo", llm.encode("héllo")], LONG)
    assert from_text == from_ids == llm.generate("héllo", LONG)[0]
    assert (from_text.prompt_tokens, len(from_text.token_ids), from_text.finish_reason) == (6, 30, "length")


def test_a_stream_joins_to_the_output(llm):
    pieces = list(llm.stream(["a", "b"], LONG))
    for index, output in enumerate(llm.generate(["a", "b"], LONG)):
        own = [piece for piece in pieces if piece.index == index]
        assert ("".join(piece.text for piece in own), own[-1].output) == (output.text, output)


def test_closing_a_stream_frees_its_pages(llm):
    stream = llm.stream(["a", "b"], LONG)
    next(stream)
    assert llm._runtime.engine.load().free_blocks < llm._runtime.engine.load().blocks
    stream.close()
    assert llm._runtime.engine.step() == 0
    assert llm._runtime.engine.load().free_blocks == llm._runtime.engine.load().blocks


def test_nan_logits_are_an_error_that_harms_no_later_request(tmp_path):
    llm = LLM(tiny.write_model(tmp_path, edit=lambda tensors: tensors["model.embed_tokens.weight"][7].fill_(torch.nan)))
    short = Sampling(max_new_tokens=4)
    alone, spoiled = llm.generate([[1, 2]], short), llm.stream([[3], [7] * 9], short)
    with pytest.raises(TreadleError, match="not finite"):
        list(spoiled)
    assert llm.generate([[1, 2]], short) == alone  # In the pages that held NaN.
    assert llm._runtime.engine.load().free_blocks == llm._runtime.engine.load().blocks


def test_the_context_ends_an_answer(llm):
    output = llm.generate([[1] * 60], LONG)[0]
    assert (len(output.token_ids), output.finish_reason) == (4, "length")


def test_a_stop_string_ends_an_answer(llm):
    text = llm.generate("a", LONG)[0].text
    stop = next(character for character in text[3:] if character.isascii())
    output = llm.generate("a", Sampling(stop=stop, ignore_eos=True))[0]
    assert (output.text, output.finish_reason) == (text.partition(stop)[0], "stop")


def test_a_stop_string_may_spell_a_special_token(llm):
    anything = {"temperature": 100.0, "ignore_eos": True}
    outputs = llm.generate(["a"] * 30, [Sampling(seed=seed, stop="<eos>", **anything) for seed in range(30)])
    assert {output.token_ids[-1] for output in outputs if output.finish_reason == "stop"} == {256}
    assert not any(256 in output.token_ids[:-1] for output in outputs)


def test_yarn_extends_the_context(tmp_path):
    assert LLM(tiny.write_model(tmp_path, rope_scaling=tiny.YARN, max_position_embeddings=128)).max_context == 512


def test_every_eos_id_of_the_generation_config_stops(llm, tmp_path):
    ids = llm.generate("a", LONG)[0].token_ids
    tiny.write_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [999, ids[5]]}))
    output = LLM(tmp_path).generate("a")[0]
    assert (output.token_ids, output.finish_reason) == (ids[: ids.index(ids[5]) + 1], "stop")


def test_an_end_token_that_only_the_tokenizer_names_stops(tmp_path):
    llm = LLM(tiny.write_model(tmp_path, eos_token_id=None))
    assert llm.generate("a", Sampling(logit_bias={256: 100}))[0].token_ids == [256]


def test_a_keyword_may_be_none_but_not_unknown(folder):
    assert LLM(folder, quant=None, threads=None, set=None).max_context == 512
    with pytest.raises(TypeError, match="treads"):
        LLM(folder, treads=None)


def test_prompts_without_a_seed_draw_their_own(llm):
    first, second = llm.generate(["a", "a"], Sampling(max_new_tokens=30, temperature=5.0, ignore_eos=True))
    assert first.token_ids != second.token_ids


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([""], "the prompt is empty"),
        (["a", []], "prompt 2 is empty"),
        (["a" * 64], "has 64 tokens, and the context holds 64"),
        (["a" * 10**8], "100,000,000 characters"),
        ([[301]], "token id 301"),
        ([[-1]], "token id -1"),
        ([1, 2], "text or a list of token ids"),
        (["\udcff"], "not valid Unicode"),
    ],
    ids=range(8),
)
def test_a_bad_prompt_is_named_and_harms_nothing(llm, prompts, message):
    with pytest.raises(UserError, match=message):
        llm.generate(prompts)
    assert llm._runtime.engine.step() == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant": "int3"}, "quant must be one of"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"max_context": 513}, "more than the 512 positions"),
        ({"max_context": 512, "kv_cache_bytes": 20_000}, "set --kv-cache-bytes to 163840"),
        ({"kv_cache_bytes": 1}, "cannot hold 16 tokens"),
        ({"kv_cache_bytes": 1 << 60}, "memory that is left"),
        ({"device": "npu"}, "torch-npu"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_bad_settings(folder, settings, message):
    with pytest.raises(UserError, match=message):
        LLM(folder, **settings)


def test_what_was_not_asked_for_is_a_warning(folder, caplog, monkeypatch):
    monkeypatch.setenv("TREADLE_KERNELS", "portable")
    with caplog.at_level(logging.WARNING):
        assert LLM(folder, threads=10_000, kv_cache_bytes=20_000).max_context == 48
    for words in (f"using {host.allowed_cpus()} threads", "cut to 48 tokens", "portable kernels (not tuned"):
        assert words in caplog.text


def test_torchs_global_settings_are_left_alone(folder):
    before = torch.get_num_threads(), torch.get_rng_state().tolist()
    LLM(folder, threads=1).generate("a", Sampling(temperature=1.0, max_new_tokens=3))
    assert (torch.get_num_threads(), torch.get_rng_state().tolist()) == before
