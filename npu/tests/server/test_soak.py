"""Mixed requests on a cache too small for them, with clients that leave, hog, idle or send wrong bodies."""

import concurrent.futures
import contextlib
import itertools
import random
import socket

import pytest

from npu.tests import tiny
from npu.tests.server.served import COMPLETIONS, events, limited_to, schema_format, serving, until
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


@pytest.fixture(scope="module")
def small(folder):
    with serving(folder, "--kv-cache-bytes=160000", "--max-step-tokens=48", program=limited_to(256, 256)) as server:
        yield server


def question(rng, llm, server):
    """A body and its answer: the offline engine's if that can give one, or else the idle server's."""
    prompt = tiny.tokens(80, rng.randrange(3))[: rng.randint(0, 80)] + tiny.tokens(rng.randint(1, 20), rng.random())
    most = rng.randint(1, 70)
    body = {"temperature": rng.choice([0, 1]), "top_p": rng.choice([1, 0.8]), "seed": rng.randrange(99), "stop": ["e"]}
    if rng.random() < 0.5:
        (output,) = llm.generate([prompt], Sampling(max_new_tokens=most, **body))
        answer = {"text": output.text, "token_ids": output.token_ids, "finish_reason": output.finish_reason}
        return body | {"prompt": prompt, "max_tokens": most}, [answer | {"index": 0, "logprobs": None}]
    body |= {"prompt": prompt, "max_tokens": most} | rng.choice(EXTRAS)
    return body, server.choices(**body)


def hogs(server):
    """Requests that would take all of the memory, the seats and the steps, each with its answer if it has one."""
    many = {"prompt": [3], "n": 64, "max_tokens": 60, "seed": 1}
    long = {"prompt": tiny.tokens(int(server.metrics()["cache_pages"]) * 16 - 20), "max_tokens": 9, "seed": 1}
    return [({"prompt": "word " * 800_000}, None), *((body, server.choices(**body)) for body in (many, long))]


def visit(server, rng, body, answer):
    if answer is None:
        assert server.ask(COMPLETIONS, body)[0] == 400
        return "refused"
    fate, stream = rng.random(), rng.random() < 0.5
    if fate < 0.2 and "stop" in body:
        endless = {"prompt": body["prompt"], "max_tokens": 150, "ignore_eos": True, "stream": stream}
        with contextlib.closing(server.send(COMPLETIONS, endless)) as connection:
            if stream:
                list(itertools.islice(events(connection.getresponse()), rng.choice([0, 1, 10])))
        return "left"
    if fate < 0.27 and "stop" in body:
        assert server.ask(COMPLETIONS, rng.choice(MALFORMED))[0] == 400
        return "refused"
    assert server.choices(**body, stream=stream) == answer
    return "right"


def soak(server, llm, count, rounds):
    """Returns the server's memory after each round."""
    rng, memory, before = random.Random(count), [], server.metrics()
    questions, heavy = [question(rng, llm, server) for _ in range(min(count, 500))], hogs(server)
    for _ in range(rounds):
        asked = heavy * -(-count // rounds // 1000)
        asked += rng.choices(questions, k=count // rounds - len(asked))
        visits = [(server, random.Random(rng.random()), *each) for each in rng.sample(asked, len(asked))]
        with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool, contextlib.ExitStack() as idle:
            for _ in range(300):
                idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            fates = list(pool.map(lambda arguments: visit(*arguments), visits))
        assert set(fates) == {"left", "refused", "right"}
        until(server.is_idle)
        until(lambda: server.metrics()["process_open_fds"] <= before["process_open_fds"] + 1)
        now = server.metrics()
        memory.append(now["process_resident_memory_bytes"])
        print({fate: fates.count(fate) for fate in set(fates)}, now["preemptions_total"], memory[-1], flush=True)
    for name in ("preemptions_total", "reused_tokens_total", "answers_total cancelled"):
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
