load("@rules_python//python:defs.bzl", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

exports_files(["test_hub.py"])

py_library(
    name = "packed_layers",
    testonly = True,
    srcs = [
        "make_packed_layers.py",
        "packed_model.py",
    ],
    data = ["packed_layers.safetensors"],
    visibility = ["//npu/tests:__subpackages__"],
    deps = ["//npu/tests:tiny"],
)

pytest_test(
    name = "weights_test",
    timeout = "long",
    srcs = [
        "test_checkpoints.py",
        "test_gguf.py",
        "test_gguf_encoders.py",
        "test_hub.py",
        "test_llama_cpp.py",
        "test_prequantized.py",
    ],
    env_inherit = ["TREADLE_LLAMA_CPP"],
    slow = True,
    deps = [
        ":packed_layers",
        "//npu:cli",
        "//npu/tests:gguf_files",
        "//npu/tests:tiny",
    ],
)
