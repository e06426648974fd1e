load("@rules_python//python:defs.bzl", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

exports_files(["wheel_file.py"])

py_library(
    name = "fixtures",
    testonly = True,
    srcs = glob(
        ["*.py"],
        exclude = ["test_*.py"],
    ),
    deps = [
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "double_test",
    timeout = "long",
    srcs = [
        "test_graphs.py",
        "test_helpers.py",
        "test_models.py",
        "test_operators.py",
    ],
    data = ["@torch_npu_wheel"],
    slow = True,
    deps = [
        ":fixtures",
        "//npu/treadle/backends:ascend_jit",
        "//npu/treadle/common_utils",
    ],
)

pytest_test(
    name = "hardware_test",
    timeout = "eternal",
    srcs = ["test_hardware.py"],
    hardware = ["ascend"],
    deps = [":fixtures"],
)
