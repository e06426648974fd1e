load("//tools/bazel:pytest.bzl", "pytest_test")

exports_files(["test_hub.py"])

pytest_test(
    name = "weights_test",
    timeout = "long",
    srcs = [
        "test_checkpoints.py",
        "test_hub.py",
    ],
    deps = [
        "//npu:cli",
        "//npu/tests:tiny",
    ],
)
