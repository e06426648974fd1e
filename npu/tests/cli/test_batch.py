"""The rows of --prompt-jsonl, against `LLM`."""

import dataclasses
import json

import pytest

from npu.tests import tiny
from treadle import LLM, Sampling, UserError
from treadle.cli import generate
from treadle_common.errors import TreadleError

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


def run(folder, path, rows, *flags):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_bytes(("\ufeff" + "\r\n".join(lines) + "\r\n\r\n").encode())
    generate.run([f"--model={folder}", "--threads=1", f"--prompt-jsonl={path}", "--max-new-tokens=5", *flags])


def results(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_a_row_has_its_own_id_conversation_and_sampling(folder, tmp_path, capsys):
    schema = {"enum": [[1], [2]]}
    rows = [
        '"plain"',
        {"id": 7, "prompt": "a", "max_tokens": 9.0, "temperature": 1.5, "seed": 3, "stop": None},
        {"id": "b", "prompt": "hello", "system": "Be brief."},
        {
            "id": None,
            "messages": [HELLO[0] | {"role": "User"}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        },
    ]
    run(folder, tmp_path / "rows", rows, "--json")
    llm, short = LLM(folder, threads=1), Sampling(max_new_tokens=5)
    prompts = [
        "plain",
        "a",
        llm.chat_prompt([{"role": "system", "content": "Be brief."}, *HELLO]),
        llm.chat_prompt(HELLO),
    ]
    samplings = [short, Sampling(max_new_tokens=9, temperature=1.5, seed=3), short]
    outputs = llm.generate(prompts, [*samplings, dataclasses.replace(short, json_schema=schema)])
    labels = [{}, {"id": 7}, {"id": "b"}, {"id": None}]
    assert results(capsys) == [label | dataclasses.asdict(each) for label, each in zip(labels, outputs, strict=True)]


def test_other_columns_are_named_once_and_their_rows_run(folder, tmp_path, capsys, caplog):
    rows = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2, "temprature": 1, "messages": HELLO}] * 2
    run(folder, tmp_path / "rows", rows, "--json")
    expected = LLM(folder, threads=1).generate(["a", "b"] * 2, Sampling(max_new_tokens=5))
    assert results(capsys) == [dataclasses.asdict(each) for each in expected]
    assert [message.partition(", line ")[2] for message in caplog.messages if "not used" in message] == [
        "1: the unknown key 'answer' is not used",
        "2: the unknown key 'temprature' is not used; did you mean 'temperature'?",
        "2: the key 'messages' is not used in a row that has a 'prompt'",
    ]


BAD = {
    "the prompt has 600 tokens": {"prompt": "a" * 600},
    'either "prompt" or "messages"': {"question": "a"},
    "a conversation is a list": {"messages": "hello"},
    "role must be one of": {"messages": [{"role": "human", "content": "a"}]},
    "top_p must be at most 1": {"prompt": "a", "top_p": 2},
    "ignore_eos must be true or false": {"prompt": "a", "ignore_eos": "false"},
    "stop must be a list": {"prompt": "a", "stop": 1.5},
    "response_format must be": {"prompt": "a", "response_format": "json"},
    "the regex": {"prompt": "a", "regex": "("},
    "enforced to the end": {
        "prompt": "a",
        "json_schema": {"type": "object", "properties": dict.fromkeys(range(700), True)},
    },
}


def test_a_bad_row_gets_an_error_in_its_place_and_the_others_run(folder, tmp_path, capsys):
    good = {"prompt": "fine"}
    rows = [each for number, row in enumerate(BAD.values()) for each in (row | {"id": number}, good)]
    with pytest.raises(UserError, match=r"line 1: the prompt has .* \(11 of 21 prompts failed\)"):
        run(folder, tmp_path / "rows", [*rows, "{not json"], "--json")
    *lines, last = results(capsys)
    (expected,) = LLM(folder, threads=1).generate("fine", Sampling(max_new_tokens=5))
    assert lines[1::2] == [dataclasses.asdict(expected)] * len(BAD)
    for number, (line, message) in enumerate(zip(lines[::2], BAD, strict=True)):
        assert (line["id"], f"line {2 * number + 1}: " in line["error"], message in line["error"]) == (
            number,
            True,
            True,
        )
    assert "line 21: it is not JSON" in last["error"]


def test_without_json_a_bad_row_is_an_empty_line(folder, tmp_path, capsys):
    rows = [{"prompt": "a", "regex": "one"}, {"prompt": "a", "logprobs": 1}, {"prompt": "a", "regex": "two"}]
    with pytest.raises(UserError, match="line 2: logprobs needs --json"):
        run(folder, tmp_path / "rows", rows)
    assert capsys.readouterr().out == "one\n\ntwo\n"


def test_a_row_whose_logits_fail_is_not_the_users_mistake(tmp_path, capsys):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][ord("x") - ord("!")] = float("nan")

    with pytest.raises(TreadleError, match="1 of 2 prompts failed") as caught:
        run(
            tiny.write_model(tmp_path, edit=poison),
            tmp_path / "rows",
            ['"x"', {"prompt": "a", "regex": "b"}],
            "--quant=none",
        )
    assert (caught.value.exit_code, capsys.readouterr().out) == (1, "\nb\n")
