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

SUITE = [
    "test_products.py",
    "test_runner.py",
    "test_sampling.py",
    "test_tiles.py",
]

SUITE_DEPS = [
    "//npu/benchmarks:gpu",
    "//npu/tests:tiny",
    "//npu/tests/backends/conformance:targets",
    "//npu/tests/weights:packed_layers",
]

pytest_test(
    name = "interpreted_test",
    timeout = "long",
    srcs = SUITE,
    env = {"TRITON_INTERPRET": "1"},
    slow = True,
    deps = SUITE_DEPS,
)

pytest_test(
    name = "kernels_test",
    timeout = "long",
    srcs = SUITE,
    hardware = ["gpu"],
    deps = SUITE_DEPS,
)

pytest_test(
    name = "compile_test",
    timeout = "long",
    srcs = ["test_compile.py"],
    slow = True,
    deps = ["//npu/treadle/backends"],
)
