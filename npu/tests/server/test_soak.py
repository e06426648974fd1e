"""Requests of every dialect on a cache too small for them, with clients that leave, hog, idle or send wrong bodies."""

import concurrent.futures
import contextlib
import itertools
import json
import random
import socket

import pytest

from npu.tests import tiny
from npu.tests.server import parrot
from npu.tests.server.served import CHAT, COMPLETIONS, MESSAGES, RESPONSES, limited_to, schema_format, serving, until
from treadle import Sampling

CLIENTS = 24
EXTRAS = [
    {"logprobs": 3},
    {"logprobs": 1, "echo": True},
    {"n": 3},
    {"frequency_penalty": 0.8, "repetition_penalty": 1.3, "logit_bias": {"7": 3}},
    {"response_format": schema_format({"type": "array", "items": {"type": "integer"}})},
]
MALFORMED = [b'{"prompt": ', {"prompt": ""}, {"prompt": [999]}, {"prompt": "a" * 999}, {"prompt": "a", "tools": [{}]}]
SPACES = [197, 198, 201, 220]
COLOURS = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
PAINT = {"name": "paint", "description": "", "parameters": COLOURS}


@pytest.fixture(scope="module")
def small(folder, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "tools.jinja").write_text(parrot.TEMPLATE)
    flags = ["--kv-cache-bytes=160000", "--max-step-tokens=48", f"--chat-template={template}"]
    with serving(folder, *flags, program=limited_to(256, 256)) as server:
        yield server


def question(rng, llm, server):
    """A route, a body and its answer: the offline engine's if that can give one, or else the idle server's."""
    prompt = tiny.tokens(80, rng.randrange(3))[: rng.randint(0, 80)] + tiny.tokens(rng.randint(1, 20), rng.random())
    most = rng.randint(1, 70)
    body = {"temperature": rng.choice([0, 1]), "top_p": rng.choice([1, 0.8]), "seed": rng.randrange(99), "stop": ["e"]}
    if rng.random() < 0.5:
        (output,) = llm.generate([prompt], Sampling(max_new_tokens=most, **body))
        answer = {"text": output.text, "token_ids": output.token_ids, "finish_reason": output.finish_reason}
        return COMPLETIONS, body | {"prompt": prompt, "max_tokens": most}, [answer | {"index": 0, "logprobs": None}]
    body |= {"prompt": prompt, "max_tokens": most} | rng.choice(EXTRAS)
    return COMPLETIONS, body, server.choices(**body)


def chats(rng, server):
    """One conversation with a tool in each dialect, and the idle server's answer to the first."""
    messages, most = [{"role": "user", "content": "abc"[rng.randrange(3)] * rng.randint(1, 40)}], rng.randint(50, 110)
    choice = rng.choice(["auto", "required", "required"])
    sampling = {"seed": rng.randrange(99), "logit_bias": dict.fromkeys(SPACES, -20)}  # Or few calls would end in time.
    chat = {"messages": messages, "max_tokens": most, "tools": [{"type": "function", "function": PAINT}]}
    chat |= {"tool_choice": choice, "reasoning_effort": "none"}
    responses = {"input": messages, "max_output_tokens": most, "tools": [{"type": "function", **PAINT}]}
    responses |= {"tool_choice": choice, "reasoning": {"effort": "none"}}
    anthropic = {"messages": messages, "max_tokens": most, "tools": [{"name": "paint", "input_schema": COLOURS}]}
    anthropic |= {"tool_choice": {"type": choice.replace("required", "any")}, "thinking": {"type": "disabled"}}
    answer = gist(CHAT, server.ask(CHAT, chat | sampling)[1])
    return [
        (path, body | sampling, answer)
        for path, body in {CHAT: chat, RESPONSES: responses, MESSAGES: anthropic}.items()
    ]


def gist(path, reply):
    """The text of a reply or a stream, and its calls' arguments unless it was cut short."""
    if path == RESPONSES:
        reply = reply[-1]["response"] if isinstance(reply, list) else reply
        texts = [item["content"][0]["text"] for item in reply["output"] if item["type"] == "message"]
        calls, is_cut = (
            [item["arguments"] for item in reply["output"] if "call_id" in item],
            reply["incomplete_details"],
        )
    elif path == CHAT:
        choices = [chunk["choices"][0] for chunk in reply[:-1]] if isinstance(reply, list) else reply["choices"]
        parts = [choice.get("delta", choice.get("message")) for choice in choices]
        texts, is_cut = [part.get("content") or "" for part in parts], choices[-1]["finish_reason"] == "length"
        calls = [call["function"]["arguments"] for part in parts for call in part.get("tool_calls", [])]
    else:
        parts = [event.get("delta", {}) for event in reply] if isinstance(reply, list) else [*reply["content"], reply]
        texts, is_cut = (
            [part.get("text", "") for part in parts],
            any(p.get("stop_reason") == "max_tokens" for p in parts),
        )
        calls = [json.dumps(part["input"]) if "input" in part else part.get("partial_json", "") for part in parts]
    return "".join(texts), None if is_cut else "".join(calls)


def hogs(server):
    """Requests that would take all of the memory, the seats and the steps, each with its answer if it has one."""
    many = {"prompt": [3], "n": 64, "max_tokens": 60, "seed": 1}
    long = {"prompt": tiny.tokens(int(server.metrics()["cache_pages"]) * 16 - 20), "max_tokens": 9, "seed": 1}
    answered = [(COMPLETIONS, body, server.choices(**body)) for body in (many, long)]
    return [(COMPLETIONS, {"prompt": "word " * 800_000}, None), *answered]


def visit(server, rng, path, body, answer):
    if answer is None:
        assert server.ask(path, body)[0] == 400
        return "refused"
    fate, stream = rng.random(), rng.random() < 0.5
    is_hog = path == COMPLETIONS and "stop" not in body
    if fate < 0.2 and not is_hog:
        endless = {"prompt": body["prompt"], "max_tokens": 150, "ignore_eos": True} if path == COMPLETIONS else body
        with contextlib.closing(server.send(path, endless | {"stream": stream})) as connection:
            if stream:
                list(itertools.islice(connection.getresponse(), rng.choice([0, 2, 20])))
        return "left"
    if fate < 0.27 and not is_hog:
        assert server.ask(path, rng.choice(MALFORMED))[0] == 400
        return "refused"
    if path == COMPLETIONS:
        assert server.choices(**body, stream=stream) == answer
    else:
        assert gist(path, server.ask(path, body | {"stream": stream})[1]) == answer
    return path


def soak(server, llm, count, rounds):
    """Returns the server's memory after each round."""
    rng, memory, before = random.Random(count), [], server.metrics()
    questions, heavy = [question(rng, llm, server) for _ in range(min(count, 500))], hogs(server)
    questions += [each for _ in range(len(questions) // 10) for each in chats(rng, server)]
    for _ in range(rounds):
        asked = heavy * -(-count // rounds // 1000)
        asked += rng.choices(questions, k=count // rounds - len(asked))
        visits = [(server, random.Random(rng.random()), *each) for each in rng.sample(asked, len(asked))]
        with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool, contextlib.ExitStack() as idle:
            for _ in range(300):
                idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            fates = list(pool.map(lambda arguments: visit(*arguments), visits))
        assert set(fates) == {"left", "refused", COMPLETIONS, CHAT, RESPONSES, MESSAGES}
        until(server.is_idle)
        until(lambda: server.metrics()["process_open_fds"] <= before["process_open_fds"] + 1)
        now = server.metrics()
        memory.append(now["process_resident_memory_bytes"])
        print({fate: fates.count(fate) for fate in set(fates)}, now["preemptions_total"], memory[-1], flush=True)
    for name in ("preemptions_total", "reused_tokens_total", "answers_total cancelled", "answers_total tool_calls"):
        assert now[name] > before[name]
    assert (now["answers_total error"], "Traceback" in server.log()) == (0, False)
    return memory


def test_a_request_that_fits_the_model_but_not_the_cache_is_refused(small):
    context = int(small.metrics()["cache_pages"]) * 16
    assert context < 999
    status, reply = small.ask(COMPLETIONS, {"prompt": [1] * context})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert len(small.choices(prompt=[1] * (context - 3), ignore_eos=True)[0]["token_ids"]) == 3


def test_a_short_soak(small, llm):
    soak(small, llm, count=120, rounds=1)


@pytest.mark.slow
def test_a_hundred_thousand_requests(small, llm):
    memory = soak(small, llm, count=100_000, rounds=10)
    assert memory[-1] - memory[1] < 4 << 20
