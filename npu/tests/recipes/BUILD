load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "recipes_test",
    timeout = "long",
    srcs = [
        "test_common_utils.py",
        "test_load.py",
        "test_plan.py",
        "test_timing.py",
    ],
    # For its stand-in hub.
    data = ["//npu/tests:test_hub.py"],
    deps = [
        "//npu:cli",
        "//npu/tests:tiny",
    ],
)
