"""The server in front of two ranks that draft."""

import signal

import pytest

from npu.tests.server.served import COMPLETIONS, PATIENCE, events, joined, serving
from treadle import LLM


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
