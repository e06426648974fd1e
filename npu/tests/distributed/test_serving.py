"""The server in front of each parallel mode."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from npu.tests import tiny
from npu.tests.server.served import serving
from treadle import LLM, Sampling

MODES = {
    "cp": ["parallel_config.cp_size=2"],
    "kvp": ["parallel_config.kvp_size=2", "parallel_config.o_proj_tp_size=2"],
    "o_proj": ["parallel_config.o_proj_tp_size=2"],
    "afd": ["model_config.enable_afd=true"],
    "pp": ["parallel_config.pp_size=2"],
}
PROMPTS = [tiny.tokens(length, seed=length) for length in (190, 1, 35, 77)]


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_clients_get_one_ranks_answers(tmp_path, mode):
    folder = tiny.write_model(tmp_path, "deepseek_v3")
    llm = LLM(folder, quant="none", dtype="float32", threads=1)
    expected = [each.token_ids for each in llm.generate(PROMPTS, Sampling(max_new_tokens=12, ignore_eos=True))]
    sets = [f"--set={each}" for each in ("parallel_config.world_size=2", *MODES[mode])]
    with serving(folder, *sets, "--quant=none", "--dtype=float32") as server, ThreadPoolExecutor(4) as clients:

        def ask(prompt):
            body = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "stream": len(prompt) > 50}
            return server.choices(prompt=prompt, **body)[0]["token_ids"]

        assert list(clients.map(ask, PROMPTS)) == expected
        assert ask(PROMPTS[0]) == expected[0]
        server.process.terminate()
        server.process.wait()
