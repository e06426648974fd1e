load("@rules_python//python:defs.bzl", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

py_library(
    name = "oracle",
    testonly = True,
    srcs = ["oracle.py"],
    deps = ["//npu/tests:tiny"],
)

pytest_test(
    name = "oracles_test",
    timeout = "long",
    srcs = [
        "test_against_oracles.py",
        "test_families.py",
    ],
    data = ["plain_grok.py"],
    slow = True,
    deps = [
        ":oracle",
        "//npu/tests:real_model",
        "//npu/tests:tiny",
    ],
)

# It has only slow tests, so that a usual run fetches neither model.
pytest_test(
    name = "real_weights_test",
    timeout = "long",
    srcs = ["test_real_weights.py"],
    data = [
        "@gpt2",
        "@granite_4_350m",
    ],
    hardware = [],
    slow = True,
    deps = [
        ":oracle",
        "//npu/tests:real_model",
    ],
)
