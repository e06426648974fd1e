"""Bad input gets a 4xx that names the cause, and harms nobody."""

import concurrent.futures
import contextlib
import functools
import json
import re
import socket
import sys
from pathlib import Path

import openai
import pytest
import tokenizers

from npu.tests import tiny
from npu.tests.server.served import CHAT, COMPLETIONS, MESSAGES, RESPONSES, schema_format, serving, spoilt, until
from treadle import UserError
from treadle.cli import serve
from treadle.server.lifetime import listen

HELLO = [{"role": "user", "content": "hello"}]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def chained(count, link):
    """Flat as JSON, and `count` deep once its references are followed."""
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(count)}
    return {"$defs": definitions | {str(count): {"type": "null"}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": []}, "the prompt is empty"),
        ({"prompt": ["a", []]}, "prompt 1 is empty"),
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": "a" * 3000}, "has 3000 tokens and the answer needs 1, but the context holds 2048"),
        ({"prompt": "a" * 3_000_000}, "3,000,000 characters"),
        ({"max_tokens": 2048}, "the answer needs 2048"),
        ({"prompt": [1, 301]}, "token id 301"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": [1, "a"]}, "text, token ids"),
        ({"prompt": [True]}, "text, token ids"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": ["a"] * 257}, "limit is 256"),
        ({"prompt": ["a"] * 9, "n": 128}, "the queue holds 1024"),
        ({"n": 129}, "n: .* 128"),
        ({"temperature": float("nan")}, "temperature: .*finite"),
        ({"temperature": "hot"}, "temperature"),
        ({"stop": ["a"] * 33}, "stop: .*32"),
        ({"logit_bias": {"301": 1}}, "logit_bias has the token id 301"),
        ({"logit_bias": {"the": 1}}, "must be token ids"),
        ({"logprobs": 21}, "logprobs: .*20"),
        ({"logprobs": 20, "n": 128, "max_tokens": 2000}, "limit is 2000000"),
        ({"regex": "("}, "regex: the regex"),
        ({"stop_token_ids": [301]}, "stop_token_ids has the token id 301"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"suffix": "b"}, "suffix is not supported"),
        ({"temprature": 0}, "temprature is not supported"),
        ({"metadata": nested(64)}, "more than 64 levels"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos cannot"),
        ({"response_format": schema_format(nested(32))}, "more than 32 levels"),
        ({"response_format": schema_format({"const": "a" * 70_000})}, "limit is 65536"),
        ({"response_format": schema_format({"properties": dict.fromkeys(range(5000), True)})}, "limit is 4096"),
        ({"response_format": schema_format({"type": "colour"})}, "colour"),
        ({"response_format": schema_format({"type": "array", "uniqueItems": True, "minItems": 2})}, "uniqueItems"),
        ({"response_format": schema_format({"x-guidance": {"lenient": True}})}, "x-guidance"),
        ({"response_format": schema_format({"$ref": "#"})}, "ref leads only back to itself"),
        ({"response_format": schema_format({"oneOf": [{"type": "number"}, {"type": "integer"}]})}, "use anyOf"),
        ({"response_format": schema_format({"type": "string", "pattern": "(?=a)"})}, "look-around"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_completion(server, fields, message):
    status, reply = server.ask(COMPLETIONS, {"prompt": "a", "stream": True} | fields)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert re.search(message, reply["error"]["message"])
    assert server.choices(prompt="a", max_tokens=1)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": None}]}, "messages.0"),
        ({"messages": [{"role": "function", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, "messages"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"ignore_eos": True}}, "ignore_eos"),
    ],
)
def test_a_bad_chat_names_its_field(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.chat.completions.create(**{"model": "tiny", "messages": HELLO} | fields)
    assert caught.value.param == param


def test_tokenize_counts_past_the_context_but_not_without_end(server):
    assert server.ask("/tokenize", {"prompt": "a" * 9000})[1]["count"] == 9000
    for body in ({"prompt": "a" * 3_000_000}, {"messages": [{"role": "user", "content": "a" * 3_000_000}]}):
        assert server.ask("/tokenize", body)[1]["error"]["code"] == "context_length_exceeded"


def peak_bytes(server):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def test_prompts_far_past_a_large_context_are_refused_in_little_memory(tmp_path):
    tiny.write_model(tmp_path, max_position_embeddings=131_072)
    words = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    words.add_tokens(["-" * 64])  # With a token this long, no count of characters shows that a text is too long.
    words.save(str(tmp_path / "tokenizer.json"))
    text = "word " * 800_000
    bodies = [(COMPLETIONS, {"prompt": text}), (CHAT, {"messages": [{"role": "user", "content": text}]})] * 3
    with serving(tmp_path) as server:
        server.choices(prompt="a")
        before = peak_bytes(server)
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            replies = list(pool.map(lambda each: server.ask(*each), bodies))
        assert {(status, reply["error"]["code"]) for status, reply in replies} == {(400, "context_length_exceeded")}
        assert peak_bytes(server) - before < 150 << 20
        assert server.ask("/tokenize", {"prompt": text[:200_000]})[1]["count"] == 200_000
        # Far more characters than the context has tokens, and yet it fits.
        status, reply = server.ask(COMPLETIONS, {"prompt": "-" * 64 * 2100, "max_tokens": 1})
        assert (status, reply["usage"]["prompt_tokens"]) == (200, 2100)


@pytest.mark.parametrize("raw", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"n":' + b"9" * 9999 + b"}"], ids=len)
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, RESPONSES, MESSAGES, "/tokenize", "/detokenize"])
def test_a_body_that_is_no_json_object(server, path, raw):
    status, reply = server.ask(path, raw)
    assert (status, reply["error"]["message"][:8]) == (400, "the body")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(server, encoding):
    assert server.ask("/tokenize", '{"prompt":\r\n"é"}\r\n'.encode(encoding))[1]["count"] == 2


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_comes(server):
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", COMPLETIONS, headers={"Authorization": "Bearer sesame", "Content-Length": 10**10})
        assert connection.getresponse().status == 413
    assert server.ask(COMPLETIONS, iter([b" " * 2**20] * 5))[0] == 413


def test_what_is_not_there(server):
    with pytest.raises(openai.NotFoundError, match="has the model 'tiny', not 'gpt'"):
        server.client.completions.create(model="gpt", prompt="a")
    assert server.ask("/v1/moderations", {})[0] == 404
    assert server.ask(COMPLETIONS)[1]["error"]["message"] == "Method Not Allowed: GET /v1/completions"


@pytest.mark.parametrize(
    "schema",
    [
        chained(1900, lambda ref: ref),
        chained(1300, lambda ref: {"allOf": [ref]}),
        chained(1300, lambda ref: {"items": ref}),
        chained(130, lambda ref: functools.reduce(lambda inner, _: {"items": inner}, range(28), ref)),
        chained(60, lambda ref: {"allOf": [ref, ref]}),
        chained(60, lambda ref: {"anyOf": [ref, ref]}),
        chained(800, lambda ref: {"type": "array", "items": ref, "minItems": 1}),
        {"type": "string", "pattern": "(" * 9000 + "a" + ")" * 9000},
        {"type": "string", "pattern": "((a{999}){999}){999}"},
        {"type": "array", "minItems": 10**18},
        {"type": "number", "multipleOf": 0},
    ],
    ids=range(11),
)
def test_a_schema_that_is_small_only_on_paper_is_served_or_refused(server, schema):
    status, reply = server.ask(COMPLETIONS, {"prompt": "a", "response_format": schema_format(schema)})
    assert status == 200 or "enforced" in reply["error"]["message"]
    assert server.choices(prompt="a", max_tokens=1)


def test_no_value_in_any_field_gives_a_500(server):
    shared = {"max_tokens": 2, "n": 1, "temperature": 1, "top_p": 1, "top_k": 1, "seed": 1, "stop": ["a"], "model": ""}
    shared |= {"min_p": 0.1, "stop_token_ids": [1]}
    shared |= {"logit_bias": {"1": 1}, "repetition_penalty": 2, "presence_penalty": 1, "stream_options": {}}
    shared |= {"response_format": schema_format({"type": "integer", "minimum": 1}), "ignore_eos": False}
    bodies = {
        COMPLETIONS: shared | {"prompt": [[1], "a"], "echo": True, "logprobs": 1},
        CHAT: shared | {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}], "name": "n"}]},
        "/tokenize": {"prompt": "a", "add_special_tokens": True},
        "/detokenize": {"tokens": [1]},
    }
    cases = [(path, json.dumps(each).encode()) for path, body in bodies.items() for each in spoilt(body)]
    statuses = {case: server.ask(*case)[0] for case in cases}
    assert [case for case, status in statuses.items() if status >= 500] == []
    assert set(statuses.values()) == {200, 400, 404}


def test_a_schema_that_proves_too_complex_half_way_is_still_a_400(server):
    schema = {"type": "object", "properties": dict.fromkeys(range(700), True)}
    status, reply = server.ask(COMPLETIONS, {"prompt": "a", "response_format": schema_format(schema)})
    assert (status, "could not be enforced to the end" in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    "path",
    [
        COMPLETIONS,
        CHAT,
        RESPONSES,
        MESSAGES,
        "/v1/models",
        "/v1/models/tiny",
        "/tokenize",
        "/detokenize",
        "/tokenizer_info",
        "/metrics",
        "/",
    ],
)
def test_the_key_guards_every_route_but_health(server, path):
    for value in ["", "Bearer", "Bearer sesam", "Bearer sésame", "Basic sesame"]:
        assert server.ask(path, headers={"Authorization": value})[0] == 401
    assert server.ask(path, {"prompt": "a"}, headers={})[0] == 401
    assert server.ask(path, headers={"Authorization": "bearer sesame"})[0] != 401
    assert server.ask("/health", headers={})[0] == 200


def test_prompts_and_the_key_stay_out_of_the_log(server):
    server.choices(prompt="confidential")
    server.ask(COMPLETIONS, {"prompt": "confidential", "n": 0})
    assert not any(secret in server.log() for secret in ["confidential", "sesame"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_harms_nobody(server, stream):
    until(server.is_idle)
    before = server.metrics()["answers_total cancelled"]
    leaver = server.send(
        COMPLETIONS, {"prompt": "a", "n": 128, "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    )
    until(lambda: server.metrics()["running"])
    leaver.close()
    server.send(COMPLETIONS, b"{", headers={"Authorization": "Bearer sesame", "Content-Length": 99}).close()
    until(server.is_idle)
    assert server.metrics()["answers_total cancelled"] > before
    assert server.choices(prompt="a")


def test_logits_that_are_not_finite_fail_one_request(tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][9] = float("nan")

    with serving(tiny.write_model(tmp_path, edit=poison), "--quant=none", "--log-requests") as server:
        ask = {"model": server.name, "max_tokens": 1}
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.client.completions.create(**ask, prompt=[9], logprobs=1, echo=True)
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.client.completions.create(**ask, prompt=[9], stream=True))
        assert server.client.completions.create(**ask, prompt="logged").usage.completion_tokens == 1
        assert "logged" in server.log()


def test_mistakes_at_start(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="already in use"):
        listen(*taken.getsockname())
    with pytest.raises(UserError, match="API key is empty"):
        serve.run(["--model=/no/model", "--api-key="])
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(UserError, match=r"needs uvicorn.*treadle\[serve\]"):
        serve.run(["--model=/no/model"])
