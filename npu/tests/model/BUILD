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

# It has only slow tests, so that a usual run fetches none of the models.
pytest_test(
    name = "real_weights_test",
    timeout = "long",
    srcs = [
        "test_real_encoders.py",
        "test_real_weights.py",
    ],
    data = [
        "@all_minilm",
        "@e5_small",
        "@gpt2",
        "@granite_4_350m",
        "@ms_marco_minilm",
    ],
    hardware = [],
    slow = True,
    deps = [
        ":oracle",
        "//npu/tests:real_model",
    ],
)
