load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "backend_test",
    timeout = "long",
    srcs = ["test_backend.py"],
    hardware = [
        "cpu",
        "gpu",
    ],
    deps = [
        "//npu/tests:tiny",
        "//npu/tests/backends/conformance:targets",
    ],
)

STEPS = [
    "test_runner.py",
    "test_sampling.py",
]

pytest_test(
    name = "interpreted_steps_test",
    timeout = "long",
    srcs = STEPS,
    env = {"TRITON_INTERPRET": "1"},
    slow = True,
    deps = [
        "//npu/tests:tiny",
        "//npu/tests/backends/conformance:targets",
    ],
)

pytest_test(
    name = "steps_test",
    timeout = "long",
    srcs = STEPS,
    hardware = ["gpu"],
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
