load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "oracles_test",
    timeout = "long",
    srcs = ["test_against_oracles.py"],
    data = ["plain_grok.py"],
    deps = [
        "//npu/tests:real_model",
        "//npu/tests:tiny",
    ],
)
