load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "common_utils_test",
    timeout = "long",
    srcs = ["test_common_utils.py"],
    deps = [
        "//npu/treadle",
        "//npu/treadle/common_utils",
    ],
)
