"""Two ranks, on two GPUs with NCCL or in the interpreter with gloo, against one rank on the reference backend."""

import json
import os
import subprocess
import sys

import pytest

from npu.tests import tiny
from treadle import LLM, Sampling

PROMPTS = ["Two ranks", "A prompt that is too long for any graph, so its prefill runs operator by operator"]


@pytest.mark.parametrize(
    ("device", "exe_mode"),
    [
        pytest.param("cuda", "replay", marks=pytest.mark.multi_gpu),
        pytest.param("cuda", "eager", marks=pytest.mark.multi_gpu),
        pytest.param("cpu", "replay", marks=pytest.mark.slow),
    ],
)
def test_two_ranks_give_one_ranks_tokens(tmp_path, device, exe_mode):
    tiny.write_model(tmp_path, intermediate_size=128)
    flags = [
        *(f"--prompt={prompt}" for prompt in PROMPTS),
        *("--model", tmp_path, "--device", device, "--backend", "cuda", "--exe-mode", exe_mode),
        *("--quant", "none", "--dtype", "float32"),
        *("--set", "parallel_config.world_size=2", "--set", "parallel_config.attn_tp_size=2"),
        *("--max-new-tokens", "6", "--ignore-eos", "--json"),
    ]
    result = subprocess.run(
        [sys.executable, "-m", "treadle.cli.main", "generate", *flags],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": str(int(device == "cpu"))},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr
    assert "2 ranks" in result.stderr
    oracle = LLM(tmp_path, backend="reference", device="cpu", quant="none", dtype="float32")
    expected = oracle.generate(PROMPTS, Sampling(max_new_tokens=6, ignore_eos=True))
    assert [json.loads(line)["token_ids"] for line in result.stdout.splitlines()] == [
        each.token_ids for each in expected
    ]
