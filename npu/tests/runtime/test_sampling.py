"""`Sampling`'s penalties, biases, grammars and logprobs, from Python."""

import json
import re

import pytest
import torch
import transformers

from npu.tests import tiny
from treadle import LLM, Sampling, UserError

PROMPT = tiny.tokens(30)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return LLM(tiny.write_model(tmp_path_factory.mktemp("model")), threads=1)


def answer(llm, **fields):
    return llm.generate([PROMPT], Sampling(**{"max_new_tokens": 40} | fields))[0]


def test_penalties_and_biases_change_the_greedy_choice_as_defined(llm):
    fields = {"repetition_penalty": 1.3, "presence_penalty": -1.5, "frequency_penalty": 0.4, "logit_bias": {7: 2.5}}
    new = answer(llm, ignore_eos=True, **fields).token_ids
    repetition = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    for count, logits in enumerate(llm.logits(PROMPT + new)[len(PROMPT) - 1 : -1]):
        counts = torch.tensor(new[:count], dtype=torch.long).bincount(minlength=tiny.VOCABULARY)
        logits = repetition(torch.tensor([PROMPT + new[:count]]), logits[None])[0] + 1.5 * (counts > 0) - 0.4 * counts
        logits[7] += 2.5
        assert logits.argmax() == new[count]
    assert new != answer(llm, ignore_eos=True).token_ids


def test_logprobs_are_the_models_own_and_come_with_each_piece(llm):
    sampling = Sampling(max_new_tokens=9, temperature=2.0, seed=0, logprobs=3, logit_bias={5: 3})
    pieces = list(llm.stream([PROMPT], sampling))
    output = pieces[-1].output
    assert [each for piece in pieces for each in piece.logprobs] == output.logprobs
    assert [piece.token_id for piece in pieces] == [each.token_id for each in output.logprobs] == output.token_ids
    expected = llm.logits(PROMPT + output.token_ids)[len(PROMPT) - 1 : -1].log_softmax(-1)
    for each, row in zip(output.logprobs, expected, strict=True):
        assert each.logprob == pytest.approx(row[each.token_id].item(), abs=1e-5)
        assert [token for token, _ in each.top] == row.topk(3).indices.tolist()
    assert answer(llm).logprobs is None


@pytest.mark.parametrize("seed", range(5))
def test_a_regex_and_a_schema_hold_a_random_model(llm, seed):
    output = answer(llm, regex=r"(yes|no), \[[0-9]{2,4}\]", temperature=2.0, seed=seed)
    assert (bool(re.fullmatch(r"(yes|no), \[[0-9]{2,4}\]", output.text)), output.finish_reason) == (True, "stop")
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
    assert [*map(type, json.loads(answer(llm, json_schema=schema, temperature=2.0, seed=seed).text))] in (
        [bool] * 2,
        [bool] * 3,
    )


def test_a_schema_that_would_overflow_an_ordinary_stack(llm):
    definitions = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(1900)} | {"1900": {"type": "null"}}
    assert answer(llm, json_schema={"$defs": definitions, "$ref": "#/$defs/0"}).text == "null"


def test_a_stop_token_ends_the_answer_and_has_no_text(llm):
    free = answer(llm, ignore_eos=True, temperature=1.0, seed=1).token_ids
    stopped = answer(llm, ignore_eos=True, temperature=1.0, seed=1, stop_token_ids=[free[6]])
    assert (stopped.token_ids, stopped.finish_reason) == (free[:7], "stop")
    assert stopped.text == answer(llm, ignore_eos=True, temperature=1.0, seed=1, max_new_tokens=6).text


def test_a_min_p_of_one_is_greedy(llm):
    assert answer(llm, temperature=5.0, min_p=1.0) == answer(llm) != answer(llm, temperature=5.0, seed=0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"logit_bias": {301: 1}}, "logit_bias has the token id 301"),
        ({"logit_bias": {"the": 1}}, "keys of logit_bias"),
        ({"logit_bias": {1: float("nan")}}, "value of logit_bias"),
        ({"stop_token_ids": [301]}, "stop_token_ids has the token id 301"),
        ({"stop_token_ids": ["a"]}, "stop_token_ids must be a whole number"),
        ({"regex": "("}, "the regex"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot"),
        ({"json_schema": "{}"}, "json_schema must be a dict"),
        ({"json_schema": {"enum": {1}}}, "the schema is not JSON"),
        ({"json_schema": {"type": "colour"}}, "colour"),
        ({"min_p": 2}, "min_p must be at most 1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be at least"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_any_prompt_starts(llm, fields, message):
    with pytest.raises(UserError, match=message):
        llm.stream([PROMPT], Sampling(**fields))
    assert not llm._runtime.engine.has_work
