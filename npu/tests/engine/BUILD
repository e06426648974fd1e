load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "engine_test",
    timeout = "long",
    srcs = [
        "test_sampler.py",
        "test_scheduler.py",
    ],
    deps = [
        "//npu/tests:late",
        "//npu/treadle/engine",
    ],
)
