"""The same models and steps on a real NPU."""

import numpy as np
import pytest
import torch

from npu.tests.backends.ascend import models
from treadle.backends.ascend.device import open_device

pytestmark = pytest.mark.ascend

_STREAMS = {"enable_multi_streams": True, "enable_limit_core": True, "enable_prefetch": True}
_SETTINGS = {
    "eager": {},
    "w8a16": {"int8": True},
    "w8a8": {"mm_quant_mode": "A8W8", "gmm_quant_mode": "A8W8", "enable_weight_nz": True},
    "eager_streams": _STREAMS,
    "ge_graph": {"exe_mode": "ge_graph"},
    "npugraph_ex": {"exe_mode": "npugraph_ex"},
    "ge_graph_switches": {"exe_mode": "ge_graph", "enable_superkernel": True, "enable_cache_compile": True} | _STREAMS,
    "npugraph_ex_switches": {"exe_mode": "npugraph_ex", "enable_cache_compile": True} | _STREAMS,
}


@pytest.mark.parametrize("name", _SETTINGS)
@pytest.mark.parametrize("model", ["dense", "windowed", "moe", "latent", "capped"])
def test_an_npu_gives_the_reference_logits(tmp_path, caplog, model, name):
    folder, settings = models.write(tmp_path / "model", model, torch.bfloat16), _SETTINGS[name]
    expected = models.play(models.on_reference(folder))
    for _ in range(2 if settings.get("enable_cache_compile") else 1):
        run = models.on_ascend(folder, torch.bfloat16, device=open_device(0), output_path=tmp_path, **settings)
        errors = models.errors(models.play(run), expected)
        # Medians, because rounding sends a few tokens to other experts. The last rows are those that graphs gave.
        assert max(np.median(errors), np.median(errors[-10:])) < 0.08
    assert "could not compile" not in caplog.text
