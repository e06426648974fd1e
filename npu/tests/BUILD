load("@rules_python//python:defs.bzl", "py_library")
load("//npu/treadle:folder.bzl", "ORDER")
load("//tools/bazel:pytest.bzl", "pytest_test")

package(default_visibility = ["//npu:__subpackages__"])

filegroup(
    name = "released_formats",
    srcs = glob(["formats/**"]),
)

py_library(
    name = "tiny",
    testonly = True,
    srcs = ["tiny.py"],
    data = ["families.yaml"],
    deps = ["//npu/treadle"],
)

py_library(
    name = "chats",
    testonly = True,
    srcs = ["chats.py"],
    deps = [":tiny"],
)

py_library(
    name = "gguf_files",
    testonly = True,
    srcs = ["gguf_files.py"],
    deps = [":tiny"],
)

py_library(
    name = "late",
    testonly = True,
    srcs = ["late.py"],
    deps = ["//npu/treadle/backends"],
)

py_library(
    name = "real_model",
    testonly = True,
    srcs = ["real_model.py"],
    data = ["@smollm2_135m"],
)

pytest_test(
    name = "layers_test",
    srcs = ["test_layers.py"],
    data = ["//npu/treadle/{}:build_file".format(folder) for line in ORDER for folder in line],
    deps = [
        "//npu:cli",
        "//npu/treadle/backends:ascend_jit",
        "//npu/treadle/common_utils",
    ],
)
