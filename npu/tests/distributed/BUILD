load("@rules_python//python:defs.bzl", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

py_library(
    name = "programs",
    testonly = True,
    srcs = [
        "mode_program.py",
        "rank_program.py",
    ],
    deps = [
        "//launcher:treadle_launcher",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "plans_test",
    timeout = "long",
    srcs = [
        "test_families.py",
        "test_plans.py",
    ],
    data = ["//npu/tests:released_formats"],
    slow = True,
    tags = ["exclusive"],
    deps = [":programs"],
)

pytest_test(
    name = "modes_test",
    timeout = "long",
    srcs = [
        "test_modes.py",
        "test_recipes.py",
        "test_serving.py",
    ],
    data = ["recipes.yaml"],
    env_inherit = ["TREADLE_RECIPES"],
    slow = True,
    tags = ["exclusive"],
    deps = [
        ":programs",
        "//npu:cli",
        "//npu/tests/server:served",
    ],
)

pytest_test(
    name = "shared_memory_test",
    srcs = ["test_shared_memory.py"],
    deps = [
        "//npu/treadle/backends",
        "//npu/treadle/distributed",
    ],
)

pytest_test(
    name = "machines_test",
    timeout = "long",
    srcs = [
        "hosts.py",
        "test_machines.py",
    ],
    data = ["//:docs/machines.md"],
    slow = True,
    tags = ["exclusive"],
    deps = [
        "//launcher:treadle_launcher",
        "//npu:cli",
        "//npu/tests:tiny",
        "//npu/tests/server:served",
    ],
)
