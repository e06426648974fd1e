"""The real server with its engine held, so that a test decides when each step runs."""

import contextlib
import signal

import pytest

from npu.tests import tiny
from npu.tests.server.served import COMPLETIONS, PATIENCE, events, serving, until
from treadle.backends.step import pages_for

HELD = """
import os
from treadle.cli.main import main
from treadle.engine.engine import Engine
from treadle_common.errors import TreadleError

def step(engine, step=Engine.step):
    if os.read(0, 1) != b"s":
        raise TreadleError("rank 1 died")
    return step(engine)

Engine.step = step
main()
"""


class Held:
    """One stream always decodes, so each step shows as one of its events."""

    def __init__(self, server):
        self.server, self.steps = server, 0
        self.stream = events(self.start([1], stream=True).getresponse())
        self.step()

    def start(self, prompt, **fields):
        """Returns once the server has taken the request."""
        before = self.server.metrics()["prompt_tokens_total"]
        connection = self.server.send(COMPLETIONS, {"prompt": prompt, "max_tokens": 1000, "ignore_eos": True} | fields)
        until(lambda: self.server.metrics()["prompt_tokens_total"] > before)
        return connection

    def step(self, count=1):
        for _ in range(count):
            self.server.process.stdin.write(b"s")
            assert next(self.stream)["choices"]
            self.steps += 1
        return self.server.metrics()

    def leave(self, connection):
        """Lets the step that was under way end, and runs one more."""
        before = self.server.metrics()["answers_total cancelled"]
        connection.close()
        until(lambda: self.server.metrics()["answers_total cancelled"] > before)
        return self.step(2)

    def others_pages(self, now):
        return now["cache_pages"] - now["cache_free_pages"] - pages_for(self.steps)


@contextlib.contextmanager
def holding(folder, *flags):
    with serving(folder, "--max-batch-size=2", "--max-step-tokens=16", *flags, program=("-c", HELD)) as server:
        yield Held(server)


@pytest.fixture(scope="module")
def held(folder):
    with holding(folder, "--max-queue=4", "--stall-seconds=1") as held:
        yield held


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("length", [40, 900], ids=["decoding", "in prefill"])
def test_a_client_that_leaves_frees_its_pages_within_a_step(held, length, stream):
    before = held.server.metrics()["generated_tokens_total"]
    leaver = held.start(tiny.tokens(length, seed=length + stream), stream=stream)
    now = held.step(6)
    assert (now["running"], now["generated_tokens_total"] - before > 6) == (2, length == 40)
    assert held.others_pages(now) >= pages_for(length)
    now = held.leave(leaver)
    assert (now["running"], held.others_pages(now)) == (1, 0)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_that_leaves_the_queue(held, stream):
    running, queued = held.start([2]), held.start([3], stream=stream)
    assert held.step(2)["waiting"] == 1
    now = held.leave(queued)
    assert (now["running"], now["waiting"]) == (2, 0)
    held.leave(running)


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt(held):
    long = held.start(tiny.tokens(300, seed=7), max_tokens=1)
    assert held.step(19)["running"] == 2
    assert held.step(2)["running"] == 1
    assert long.getresponse().status == 200


@pytest.mark.parametrize(("length", "n"), [(1, 3), (900, 1)], ids=["many answers", "a long prompt"])
def test_a_short_request_is_answered_behind_one_that_could_take_all(folder, length, n):
    with holding(folder, "--max-batch-size=3") as held:
        hog = held.start(tiny.tokens(length), n=n)
        before = held.step(3)["answers_total length"]
        short = held.start([5, 6], max_tokens=1)
        assert held.step(2)["answers_total length"] == before + 1
        assert short.getresponse().status == 200
        hog.close()


def test_a_full_queue_gives_429_until_there_is_room(held):
    three = held.start([2], n=3)
    response = held.server.send(COMPLETIONS, {"prompt": "a"}).getresponse()
    assert (response.status, response.headers["retry-after"]) == (429, "1")
    held.leave(three)
    held.leave(held.start([2], n=3))


def test_health_is_true_only_while_the_engine_makes_progress(held):
    until(lambda: held.server.ask("/health")[0] == 503)
    assert "no progress" in held.server.ask("/health")[1]["error"]["message"]
    until(lambda: held.step() and held.server.ask("/health")[0] == 200)


def test_an_engine_that_fails_ends_its_requests_and_the_process(folder):
    with holding(folder) as held:
        whole = held.start([2])
        held.server.process.stdin.write(b"x")
        assert [event["error"]["message"] for event in held.stream] == ["the engine has failed"]
        assert (whole.getresponse().status, held.server.process.wait(PATIENCE)) == (503, 1)
        assert held.server.log().endswith("error: the engine failed: rank 1 died\n")


def is_listening(server):
    try:
        server.ask("/health")
    except ConnectionError:
        return False
    return True


def test_a_signal_lets_what_runs_finish_and_a_second_ctrl_c_does_not(folder):
    with holding(folder, "--grace-seconds=9999") as held:
        short = held.start([2], max_tokens=5)
        held.server.process.send_signal(signal.SIGTERM)
        until(lambda: not is_listening(held.server))
        held.server.process.stdin.write(b"s" * 6)
        assert b'"completion_tokens":5' in short.getresponse().read()
        held.server.process.send_signal(signal.SIGINT)
        assert list(held.stream)[-1]["error"]["message"] == "the server is shutting down"
        assert held.server.process.wait(PATIENCE) == 130


def test_the_grace_time_ends_even_if_the_engine_and_a_client_hang(folder):
    with holding(folder, "--grace-seconds=0.5") as held:
        half_sent = held.server.send(COMPLETIONS, b"{", headers={"Content-Length": 99})
        held.server.metrics()
        held.server.process.send_signal(signal.SIGTERM)
        assert [event["error"]["message"] for event in held.stream] == ["the server is shutting down"]
        assert held.server.process.wait(PATIENCE) == 0
        assert "Traceback" not in held.server.log()
        half_sent.close()
