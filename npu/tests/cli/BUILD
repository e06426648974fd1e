load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "cli_test",
    timeout = "long",
    srcs = [
        "test_batch.py",
        "test_chat.py",
        "test_cli.py",
        "test_devices.py",
        "test_plan.py",
    ],
    # For its stand-in hub.
    data = ["//npu/tests/weights:test_hub.py"],
    deps = [
        "//npu:cli",
        "//npu/tests:gguf_files",
        "//npu/tests:real_model",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "ranks_test",
    timeout = "long",
    srcs = ["test_ranks.py"],
    data = ["@open_mpi//:mpirun"],
    env = {"MPIRUN": "$(rootpath @open_mpi//:mpirun)"},
    tags = ["exclusive"],
    deps = [
        "//npu:cli",
        "//npu/tests:tiny",
    ],
)
