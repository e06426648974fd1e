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
    ],
    deps = [":support"],
)

pytest_test(
    name = "compilers_test",
    size = "large",
    srcs = [
        "test_backends.py",
        "test_saved.py",
    ],
    slow = True,
    deps = [":support"],
)

pytest_test(
    name = "device_test",
    timeout = "long",
    srcs = ["test_gpu.py"],
    hardware = ["gpu"],
    deps = [":support"],
)
