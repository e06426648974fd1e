load("@rules_python//python:defs.bzl", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

py_library(
    name = "conftest",
    testonly = True,
    srcs = ["conftest.py"],
    deps = ["//launcher:treadle_launcher"],
)

pytest_test(
    name = "plan_test",
    srcs = [
        "test_cli.py",
        "test_devices.py",
        "test_plan.py",
    ],
    data = ["//launcher:fabric_run"],
    env = {"FABRIC_RUN": "$(rootpath //launcher:fabric_run)"},
    deps = [":conftest"],
)

pytest_test(
    name = "supervision_test",
    srcs = [
        "test_api.py",
        "test_failures.py",
        "test_process_tree.py",
        "test_signals.py",
    ],
    deps = [":conftest"],
)

pytest_test(
    name = "output_test",
    srcs = [
        "test_output.py",
        "test_terminal.py",
    ],
    deps = [":conftest"],
)

pytest_test(
    name = "training_test",
    size = "large",
    srcs = ["test_training.py"],
    slow = True,
    deps = [":conftest"],
)

pytest_test(
    name = "nodes_test",
    size = "large",
    srcs = ["test_nodes.py"],
    data = ["@open_mpi//:mpirun"],
    env = {"MPIRUN": "$(rootpath @open_mpi//:mpirun)"},
    slow = True,
    deps = [":conftest"],
)

pytest_test(
    name = "torchrun_test",
    size = "large",
    srcs = [
        "test_consolidate.py",
        "test_elastic.py",
        "test_torchrun.py",
    ],
    slow = True,
    deps = [":conftest"],
)

pytest_test(
    name = "device_test",
    timeout = "long",
    srcs = ["test_gpu.py"],
    hardware = ["gpu"],
    deps = [":conftest"],
)
