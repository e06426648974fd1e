load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "backend_test",
    timeout = "long",
    srcs = [
        "test_backend.py",
        "test_sampling.py",
    ],
    hardware = [
        "cpu",
        "gpu",
    ],
    deps = [
        "//npu/tests:tiny",
        "//npu/tests/backends/conformance:targets",
    ],
)

pytest_test(
    name = "compile_test",
    timeout = "long",
    srcs = ["test_compile.py"],
    slow = True,
    deps = ["//npu/treadle/backends"],
)
