import importlib.util

import pytest
import torch

from npu.tests.backends.ascend.double import Double

_HAS_TORCH_NPU = importlib.util.find_spec("torch_npu") is not None


def _installed(monkeypatch, **settings):
    if _HAS_TORCH_NPU:
        pytest.skip("the test double cannot stand beside the real torch_npu")
    torch.set_num_threads(1)
    return Double(**settings).install(monkeypatch)


@pytest.fixture
def double(monkeypatch):
    return _installed(monkeypatch)


@pytest.fixture
def tracing_double(monkeypatch):
    return _installed(monkeypatch, traces=True)
