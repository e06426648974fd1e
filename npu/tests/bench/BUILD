load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "load_test",
    timeout = "long",
    srcs = ["test_load.py"],
    data = ["conftest.py"],
    deps = ["//npu/tests/server:served"],
)

pytest_test(
    name = "gpu_jobs_test",
    srcs = ["test_gpu_jobs.py"],
    deps = ["//npu/benchmarks:gpu"],
)
