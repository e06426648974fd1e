load("//tools/bazel:pytest.bzl", "pytest_test")

exports_files(["test_hub.py"])

pytest_test(
    name = "weights_test",
    timeout = "long",
    srcs = [
        "make_packed_layers.py",
        "test_checkpoints.py",
        "test_gguf.py",
        "test_hub.py",
        "test_llama_cpp.py",
        "test_prequantized.py",
    ],
    data = ["packed_layers.safetensors"],
    env_inherit = ["TREADLE_LLAMA_CPP"],
    slow = True,
    deps = [
        "//npu:cli",
        "//npu/tests:gguf_files",
        "//npu/tests:tiny",
    ],
)
