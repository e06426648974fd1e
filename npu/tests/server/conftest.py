import json

import pytest

from npu.tests import tiny
from npu.tests.server.served import serving
from treadle import LLM


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, 300], "pad_token_id": 256}))
    return folder


@pytest.fixture(scope="session")
def llm(folder):
    return LLM(folder, threads=1)


@pytest.fixture(scope="session")
def server(folder):
    flags = ["--served-model-name=tiny", "--max-step-tokens=112", "--max-batch-size=80"]
    with serving(folder, *flags, key="sesame") as served:
        yield served
        assert "Traceback" not in served.log()
