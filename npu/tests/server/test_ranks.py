"""The server in front of two ranks that draft."""

import os
import re
import signal
from pathlib import Path

import pytest

from npu.tests.server.served import COMPLETIONS, PATIENCE, events, joined, serving
from treadle import LLM


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            yield child
            yield from descendants(child)


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_killed_rank_ends_the_job_without_the_grace_time(folder, is_busy):
    with serving(folder, "--set=parallel_config.world_size=2", "--grace-seconds=9999") as server:
        environments = {pid: Path(f"/proc/{pid}/environ").read_bytes() for pid in descendants(server.process.pid)}
        (second,) = (pid for pid, variables in environments.items() if b"RANK=1" in variables.split(b"\0"))
        if is_busy:
            ask = {"prompt": "a", "n": 128, "max_tokens": 2000, "ignore_eos": True, "stream": True}
            stream = events(server.send(COMPLETIONS, ask).getresponse())
            next(stream)
        os.kill(second, signal.SIGKILL)
        if is_busy:
            assert list(stream)[-1]["error"]["message"] == "the engine has failed"
        assert server.process.wait(PATIENCE) == 128 + signal.SIGKILL
        assert re.search("rank 1 .*killed by SIGKILL", server.log())


def test_two_ranks_answer_and_finish_their_streams_after_sigterm(folder):
    ranks = ["--set=parallel_config.world_size=2", "--set=parallel_config.attn_tp_size=2"]
    with serving(folder, *ranks, "--quant=none", "--dtype=float32", "--next-n=3", "--grace-seconds=9999") as server:
        # The bias makes the answer repeat, so that drafts are accepted.
        ask = {"prompt": [5, 5, 5], "max_tokens": 300, "logit_bias": {5: 100}, "logprobs": 0, "return_token_ids": True}
        (whole,) = server.choices(**ask)
        assert whole["token_ids"] == [5] * 300
        assert server.metrics()["step_seconds_count"] < 200
        expected = LLM(folder, quant="none", dtype="float32", threads=1).logits([5] * 302).log_softmax(-1)[2:, 5]
        assert whole["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)

        stream = events(server.send(COMPLETIONS, ask | {"stream": True}).getresponse())
        first = next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert joined([first, *stream]) == [whole]
        assert server.process.wait(PATIENCE) == 128 + signal.SIGTERM
