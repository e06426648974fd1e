load("@rules_python//python:defs.bzl", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

py_library(
    name = "served",
    testonly = True,
    srcs = [
        "conftest.py",
        "parrot.py",
        "served.py",
    ],
    visibility = [
        "//npu/tests/bench:__pkg__",
        "//npu/tests/distributed:__pkg__",
        "//npu/tests/runtime:__pkg__",
    ],
    deps = [
        "//npu:cli",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "api_test",
    timeout = "long",
    srcs = [
        "test_answers.py",
        "test_refusals.py",
        "test_slow_clients.py",
    ],
    deps = [
        ":served",
        "//npu/tests:real_model",
    ],
)

pytest_test(
    name = "dialects_test",
    timeout = "long",
    srcs = ["test_dialects.py"],
    data = ["clients.py"],
    slow = True,
    deps = [":served"],
)

pytest_test(
    name = "steps_test",
    timeout = "long",
    srcs = ["test_steps.py"],
    deps = [":served"],
)

pytest_test(
    name = "soak_test",
    timeout = "long",
    srcs = ["test_soak.py"],
    slow = True,
    deps = [":served"],
)

pytest_test(
    name = "ranks_test",
    timeout = "long",
    srcs = ["test_ranks.py"],
    tags = ["exclusive"],
    deps = [":served"],
)
