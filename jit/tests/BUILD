load("@rules_python//python:defs.bzl", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

py_library(
    name = "support",
    testonly = True,
    srcs = [
        "conftest.py",
        "specimens.py",
    ],
    deps = ["//jit:treadle_jit"],
)

pytest_test(
    name = "interface_test",
    timeout = "long",
    srcs = [
        "test_e3nn_interface.py",
        "test_optimize.py",
        "test_rewrites.py",
    ],
    deps = [":support"],
)

pytest_test(
    name = "compilers_test",
    size = "large",
    srcs = [
        "test_backends.py",
        "test_graphs.py",
        "test_mace.py",
        "test_saved.py",
        "test_torch_nn.py",
    ],
    data = ["formats/version_1.tjit"],
    slow = True,
    deps = [
        ":support",
        "//jit/benchmarks:mace_speed",
    ],
)

pytest_test(
    name = "device_test",
    timeout = "long",
    srcs = ["test_gpu.py"],
    hardware = ["gpu"],
    deps = [":support"],
)
