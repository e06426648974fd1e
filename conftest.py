"""Hardware marks for every test in the repository, under Bazel and under plain pytest."""

import importlib.util
import os

import pytest


def _gpus():
    import torch

    return torch.cuda.device_count()


def _npus():
    return importlib.import_module("torch_npu").npu.device_count() if importlib.util.find_spec("torch_npu") else 0


_NEEDS = {
    "gpu": ("an NVIDIA GPU", lambda: _gpus() > 0),
    "multi_gpu": ("two NVIDIA GPUs", lambda: _gpus() > 1),
    "ascend": ("an Ascend NPU and torch_npu", lambda: _npus() > 0),
    "trtllm": ("an NVIDIA GPU and TensorRT-LLM", lambda: importlib.util.find_spec("tensorrt_llm") and _gpus() > 0),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not any(item.get_closest_marker(mark) for mark in _NEEDS):
            item.add_marker(pytest.mark.cpu)


def pytest_runtest_setup(item):
    for mark, (need, present) in _NEEDS.items():
        if item.get_closest_marker(mark) and not present():
            # The plugin owns --require-hardware. Under Bazel only its own package's tests have it.
            if qualify := item.config.pluginmanager.get_plugin("treadle_qualify"):
                qualify.unmet(need, f"{_gpus()} GPUs and {_npus()} NPUs")
            if os.environ.get("TREADLE_REQUIRE_HARDWARE") == "1":
                pytest.fail(f"needs {need}, and TREADLE_REQUIRE_HARDWARE forbids skipping", pytrace=False)
            pytest.skip(f"needs {need}")
