load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "plans_test",
    timeout = "long",
    srcs = ["test_plans.py"],
    data = [
        "rank_program.py",
        "//npu/tests:released_formats",
    ],
    tags = ["exclusive"],
    deps = [
        "//launcher:treadle_launcher",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "commands_test",
    timeout = "long",
    srcs = ["test_commands.py"],
    data = ["@open_mpi//:mpirun"],
    env = {"MPIRUN": "$(rootpath @open_mpi//:mpirun)"},
    tags = ["exclusive"],
    deps = [
        "//npu:cli",
        "//npu/tests:tiny",
    ],
)
