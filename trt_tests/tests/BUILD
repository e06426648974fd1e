load("@rules_python//python:defs.bzl", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

py_library(
    name = "conftest",
    testonly = True,
    srcs = ["conftest.py"],
    deps = ["//trt_tests:conftest"],
)

pytest_test(
    name = "plugin_test",
    timeout = "long",
    srcs = [
        "test_lists.py",
        "test_plugin.py",
        "test_tensorrt_llm.py",
    ],
    data = ["//trt_tests/suites:test_grok.py"],
    deps = [":conftest"],
)

pytest_test(
    name = "pipeline_test",
    timeout = "long",
    srcs = [
        "test_commands.py",
        "test_divergence.py",
        "test_gates.py",
        "test_report.py",
        "test_server.py",
    ],
    data = [
        "stand_in_server.py",
        "@open_mpi//:mpirun",
    ],
    env = {"MPIRUN": "$(rootpath @open_mpi//:mpirun)"},
    deps = [":conftest"],
)
