load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "text_test",
    timeout = "long",
    srcs = ["test_text.py"],
    deps = ["//npu/tests:tiny"],
)
