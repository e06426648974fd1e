"""What the server answers, against the offline engine and plain arithmetic on its logits."""

import collections
import concurrent.futures
import json

import pydantic
import pytest

from npu.tests import real_model, tiny
from npu.tests.server.served import CHAT, COMPLETIONS, schema_format, serving, until
from treadle import Sampling

HELLO = [{"role": "user", "content": "hello"}]
EOS = 256


def test_a_seed_of_minus_one_is_a_random_one(server):
    assert len({server.choices(prompt="a", seed=-1, ignore_eos=True)[0]["text"] for _ in range(3)}) == 3


def test_what_other_servers_clients_send(server):
    def answer(content, **fields):
        messages = [*HELLO, {"role": "assistant", "content": content}, *HELLO]
        status, reply = server.ask(CHAT, {"messages": messages, "max_tokens": 5, "n": 2, "seed": 1} | fields)
        assert status == 200, reply
        return reply["choices"]

    assert answer(None, best_of=2, prompt_cache_retention="24h") == answer("")


def test_stream_options_shape_every_event(server):
    options = {"include_usage": True, "include_obfuscation": True}
    body = {"prompt": "a", "max_tokens": 40, "ignore_eos": True, "seed": 1, "stream": True, "stream_options": options}
    *chunks, _, _ = server.ask(COMPLETIONS, body)[1]
    assert [chunk["usage"] for chunk in chunks] == [None] * 40
    assert len({len(json.dumps(chunk["choices"])) for chunk in chunks}) > 1
    assert len({len(json.dumps(chunk)) for chunk in chunks}) == 1


def test_a_completion_is_the_offline_engines(server, llm):
    expected = llm.generate(["héllo"], Sampling(max_new_tokens=16))[0]
    reply = server.client.completions.create(model="tiny", prompt="héllo", temperature=0)
    count = len(expected.token_ids)
    assert (reply.object, reply.model, reply.id) == ("text_completion", "tiny", f"cmpl-{reply._request_id}")
    assert [(c.text, c.finish_reason, c.logprobs) for c in reply.choices] == [
        (expected.text, expected.finish_reason, None)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (6, count, 6 + count)


def test_a_chat_is_the_offline_engines_streamed_or_not(server, llm):
    sampling = Sampling(max_new_tokens=20, temperature=0.9, top_p=0.8, top_k=50, seed=3)
    expected = llm.generate([llm.chat_prompt([{"role": "system", "content": "a\nb"}, *HELLO])], sampling)[0]
    parts = [{"type": "text", "text": text} for text in "ab"]
    ask = {"model": "tiny", "messages": [{"role": "developer", "content": parts}, *HELLO], "max_completion_tokens": 20}
    ask |= {"temperature": 0.9, "top_p": 0.8, "seed": 3, "extra_body": {"top_k": 50}}
    ask |= {"logprobs": True, "top_logprobs": 3}
    whole = server.client.chat.completions.create(**ask)
    *chunks, last = server.client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    pieces, (choice,) = [chunk.choices[0] for chunk in chunks], whole.choices
    assert (whole.object, last.object) == ("chat.completion", "chat.completion.chunk")
    assert choice.message.content == "".join(piece.delta.content for piece in pieces) == expected.text
    assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(expected.token_ids) - 1)
    assert [piece.finish_reason for piece in pieces[-2:]] == [None, expected.finish_reason]
    assert last.choices == []
    assert last.usage.to_dict() == whole.usage.to_dict() | {"prompt_tokens_details": {"cached_tokens": 32}}
    assert [entry for piece in pieces for entry in piece.logprobs.content] == choice.logprobs.content
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}
    again = [*HELLO, choice.message, *HELLO]
    assert server.client.chat.completions.create(model="tiny", messages=again, max_tokens=1).choices


def test_what_benchmark_clients_send(server):
    body = {"messages": HELLO, "max_completion_tokens": 3, "stream": True, "ignore_eos": True, "stop": None}
    body |= {"repetition_penalty": 1.0, "logprobs": None, "tools": [], "user": "u", "top_k": -1}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    _, (*chunks, done) = server.ask(CHAT, body)
    assert [(len(c["choices"]), c["usage"]["completion_tokens"]) for c in chunks] == [(1, 1), (1, 2), (1, 3), (0, 3)]
    assert done == "[DONE]"


def test_a_completion_takes_either_name_for_its_length(server):
    (choice,) = server.choices(prompt="a", max_tokens=9999, max_completion_tokens=3, ignore_eos=True)
    assert len(choice["token_ids"]) == 3


def test_fields_that_ask_for_nothing_change_no_chat(server):
    plain = {"messages": HELLO, "max_tokens": 3, "seed": 1}
    idle = {"add_generation_prompt": True, "continue_final_message": False, "chat_template_kwargs": {}}
    idle["messages"] = [HELLO[0] | {"type": "text"}]
    assert server.ask(CHAT, plain | idle)[1]["choices"] == server.ask(CHAT, plain)[1]["choices"]
    assert server.ask("/tokenize", {"messages": HELLO, "add_generation_prompt": True})[0] == 200
    assert server.ask(CHAT, plain | {"add_generation_prompt": False})[0] == 400


def test_each_prompt_gets_n_choices_whatever_its_place(server):
    ask = {"n": 3, "seed": 1, "max_tokens": 8, "ignore_eos": True}
    _, reply = server.ask(COMPLETIONS, ask | {"prompt": ["one", "three"], "return_token_ids": True})
    answers = [tuple(choice["token_ids"]) for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert len(set(answers)) == 6
    assert answers[3:] == [tuple(choice["token_ids"]) for choice in server.choices(prompt="three", stream=True, **ask)]
    assert [reply["usage"][f"{name}_tokens"] for name in ("prompt", "completion", "total")] == [8, 48, 56]
    assert len({tuple(c["token_ids"]) for c in server.choices(prompt=["a", "a"], ignore_eos=True)}) == 2


def test_scoring_as_lm_eval_asks_for_it(server, llm):
    stem = tiny.tokens(200)
    prompts = [stem + llm.generate([stem], Sampling(max_new_tokens=4, ignore_eos=True))[0].token_ids, [7]]
    for _ in range(2):  # The second time, the prompt is in the cache.
        choices = server.choices(prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1234)
        for prompt, choice in zip(prompts, choices, strict=True):
            expected = llm.logits(prompt).double().log_softmax(-1)
            own, top = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
            followers = [*prompt[1:], *choice["token_ids"]]
            assert (own[0], top[0]) == (None, None)
            assert own[1:] == pytest.approx(expected[range(len(prompt)), followers].tolist(), abs=1e-5)
            is_greedy = [logprob == max(best.values()) for logprob, best in zip(own[1:], top[1:], strict=True)]
            assert is_greedy == [int(row.argmax()) == token for row, token in zip(expected, followers, strict=True)]
            assert is_greedy[-1]


def test_an_echo_names_each_token_and_its_place(server):
    (choice,) = server.choices(prompt="a<eos>éb", echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("a<eos>éb", [], "length")
    assert choice["logprobs"]["tokens"] == ["a", "<eos>", r"bytes:\xc3", r"bytes:\xa9", "b"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 6, 6, 7]
    (choice,) = server.choices(prompt="ab", echo=True, logprobs=0, response_format=schema_format({"const": 12}))
    assert (choice["text"], choice["logprobs"]["tokens"][:4]) == ("ab12", list("ab12"))
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "steering",
    [
        {"presence_penalty": -2},
        {"frequency_penalty": -0.7, "presence_penalty": 1.5},
        {"repetition_penalty": 0.5},
        {"repetition_penalty": 3},
        {"logit_bias": {"5": 2.5, "9": 2}, "frequency_penalty": 0.5},
    ],
    ids=str,
)
def test_penalties_and_biases_follow_their_formulas(server, llm, steering):
    prompt, ask = tiny.tokens(60), {"max_tokens": 30, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    (choice,) = server.choices(prompt=prompt, **ask, **steering)
    answer, penalty = choice["token_ids"], steering.get("repetition_penalty", 1)
    assert answer != server.choices(prompt=prompt, **ask)[0]["token_ids"]
    for step, row in enumerate(llm.logits(prompt + answer[:-1])[len(prompt) - 1 :]):
        unsteered = float(row.log_softmax(0)[answer[step]])
        assert choice["logprobs"]["token_logprobs"][step] == pytest.approx(unsteered, abs=1e-5)
        logits = row.tolist()
        for token in {*prompt, *answer[:step]}:
            logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        for token, count in collections.Counter(answer[:step]).items():
            logits[token] -= steering.get("presence_penalty", 0) + count * steering.get("frequency_penalty", 0)
        for token, bias in steering.get("logit_bias", {}).items():
            logits[int(token)] += bias
        assert answer[step] == logits.index(max(logits))


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(pattern="^[a-z]{2,5}$")
    legs: int = pydantic.Field(ge=0, le=8)
    tricks: list[bool] = pydantic.Field(max_length=2)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 2, "top_p": 0.9, "extra_body": {"top_k": 9}}])
def test_a_random_model_is_held_to_a_schema(server, sampling):
    reply = server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Pet, n=8, **sampling)
    assert [(type(choice.message.parsed), choice.finish_reason) for choice in reply.choices] == [(Pet, "stop")] * 8


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The openai package's own, for its parsed messages.
def test_a_parsed_reply_can_go_back_into_the_conversation(server):
    chat = server.client.chat.completions
    message = chat.parse(model="tiny", messages=HELLO, response_format=Pet, seed=1).choices[0].message
    assert chat.create(model="tiny", messages=[*HELLO, message, *HELLO], max_tokens=1).usage.completion_tokens == 1


def forced(server, text, **options):
    """The pieces of a stream that a schema forces to spell `text` in quotes, a byte at a time."""
    body = {"prompt": "a", "max_tokens": 99, "response_format": schema_format({"const": text})} | options
    _, chunks = server.ask(COMPLETIONS, body | {"stream": True})
    pieces = [chunk["choices"][0]["text"] for chunk in chunks[:-1]]
    assert "".join(pieces) == server.choices(**body)[0]["text"]
    return pieces


def test_no_part_of_a_stop_string_leaks(server):
    assert "".join(forced(server, "a DEFGHIJ b", stop="DEFGHIJ")) == '"a '
    assert forced(server, "DEx", stop=["DEFGHIJ"]) == ['"', "", "", "DEx", '"', ""]


def test_a_character_comes_once_it_is_whole(server):
    assert forced(server, "語🙂") == ['"', "", "", "語", "", "", "", "🙂", '"', ""]


@pytest.mark.parametrize("eos", [256, 300])
def test_every_end_token_ends_the_answer_and_is_scored(server, eos):
    ask = {"prompt": [1, 2], "logit_bias": {eos: 100}, "max_tokens": 3, "echo": True, "logprobs": 1}
    (choice,) = server.choices(**ask)
    assert (choice["token_ids"], choice["finish_reason"], len(choice["logprobs"]["tokens"])) == ([eos], "stop", 3)
    assert server.choices(**ask, ignore_eos=True)[0]["token_ids"] == [eos] * 3


def test_an_end_token_in_a_prompt_is_not_padding(server):
    prompts, ask = [[EOS, 5, EOS, 6], [5, 6], tiny.tokens(30)], {"temperature": 0, "logprobs": 2}
    together = [choice["logprobs"] for choice in server.choices(prompt=prompts, **ask)]
    assert together == [server.choices(prompt=prompt, **ask)[0]["logprobs"] for prompt in prompts]
    assert together[0] != together[1]


def test_the_same_tokens_and_logprobs_alone_or_among_64(server):
    base = {"max_tokens": 24, "seed": 5, "ignore_eos": True}
    probes = [
        base | {"prompt": tiny.tokens(150, seed=1), "logprobs": 5, "echo": True},
        base | {"prompt": tiny.tokens(150, seed=2), "logprobs": 2, "presence_penalty": 1, "top_p": 0.9, "n": 2},
        base | {"prompt": "plain"},
    ]
    alone = [server.choices(**probe) for probe in probes]
    crowd = {"prompt": [tiny.tokens(3 + seed, seed) for seed in range(64)], "max_tokens": 1900, "ignore_eos": True}
    others = server.send(COMPLETIONS, crowd)  # With no seed.
    until(lambda: server.metrics()["running"] == 64)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        among = pool.map(lambda i: server.choices(**probes[i % 3], stream=i >= 3), range(6))
        assert list(among) == alone * 2
    assert server.metrics()["running"] == 64
    others.close()
    until(server.is_idle)


def test_tokenize_and_back(server, llm):
    tokens = llm.encode("é<eos> b")
    assert server.ask("/tokenize", {"prompt": "é<eos> b"})[1] == {"tokens": tokens, "count": 5, "max_model_len": 2048}
    assert server.ask("/detokenize", {"tokens": tokens})[1] == {"prompt": "é<eos> b"}
    assert server.ask("/tokenize", {"messages": HELLO})[1]["tokens"] == llm.chat_prompt(HELLO)
    assert server.ask("/tokenizer_info")[1] == {"eos_token": "<eos>"}
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]


def test_metrics_count_what_was_served(server):
    until(server.is_idle)
    before = server.metrics()
    server.choices(prompt="abc", n=2, max_tokens=5, ignore_eos=True)
    after = server.metrics()
    expected = {
        "prompt_tokens_total": 3,
        "generated_tokens_total": 10,
        "answers_total length": 2,
        "first_token_seconds_count": 1,
        "request_seconds_count": 1,
        "step_seconds_count": 5,
        "http_responses_total /v1/completions 200": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert f"budget is {after['cache_bytes']:.0f} bytes" in server.log()


def test_a_real_model():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(real_model.folder()) as server:
        ask = {"model": server.name, "messages": question, "temperature": 0, "max_tokens": 40}
        (choice,) = server.client.chat.completions.create(**ask, logprobs=True).choices
        assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
        spelt = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert spelt == b"The capital of France is Paris.<|im_end|>"
        ask |= {"response_format": {"type": "json_object"}, "frequency_penalty": 2, "max_tokens": 200}
        assert isinstance(json.loads(server.client.chat.completions.create(**ask).choices[0].message.content), dict)


def test_http_and_python_ask_for_the_same_things(server, llm):
    fields = {"temperature": 1.5, "min_p": 0.05, "seed": 4, "regex": "[a-f]{30}", "frequency_penalty": 0.5}
    fields["stop_token_ids"] = llm.encode("f")
    (choice,), (output,) = server.choices(prompt="a", max_tokens=40, **fields), llm.generate("a", Sampling(**fields))
    assert (choice["text"], choice["token_ids"]) == (output.text, output.token_ids)
    assert output.token_ids[-1:] == llm.encode("f")
