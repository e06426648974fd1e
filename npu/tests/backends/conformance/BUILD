load("@rules_python//python:defs.bzl", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

package(default_visibility = ["//npu:__subpackages__"])

py_library(
    name = "targets",
    testonly = True,
    srcs = ["targets.py"],
    deps = ["//npu/treadle/backends"],
)

SUITE = [
    "test_models.py",
    "test_operators.py",
]

pytest_test(
    name = "cpu_test",
    timeout = "long",
    srcs = SUITE + ["test_defaults.py"],
    env = {"TRITON_INTERPRET": "1"},
    slow = True,
    deps = [
        ":targets",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "conformance_test",
    timeout = "eternal",
    srcs = SUITE,
    hardware = [
        "ascend",
        "gpu",
    ],
    tags = ["exclusive"],
    deps = [
        ":targets",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "ranks_test",
    timeout = "long",
    srcs = ["test_ranks.py"],
    hardware = ["multi_gpu"],
    slow = True,
    tags = ["exclusive"],
    deps = [
        "//npu:cli",
        "//npu/tests:tiny",
    ],
)
