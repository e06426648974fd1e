load("@rules_python//python:defs.bzl", "py_library")
load("//npu/kernels:defs.bzl", "kernel_libraries")
load("//tools/bazel:pytest.bzl", "pytest_test")

package(default_visibility = ["//npu:__subpackages__"])

exports_files(["test_hub.py"])

filegroup(
    name = "released_formats",
    srcs = glob(["formats/**"]),
)

py_library(
    name = "tiny",
    testonly = True,
    srcs = ["tiny.py"],
    deps = ["//npu:runtime"],
)

py_library(
    name = "real_model",
    testonly = True,
    srcs = ["real_model.py"],
    data = ["@smollm2_135m"],
)

py_library(
    name = "plain_grok",
    testonly = True,
    srcs = ["plain_grok.py"],
)

pytest_test(
    name = "export_test",
    timeout = "long",
    srcs = ["test_export.py"],
    data = [":released_formats"],
    deps = [
        ":tiny",
        "//npu:cli",
    ],
)

pytest_test(
    name = "engine_test",
    srcs = [
        "test_sampler.py",
        "test_scheduler.py",
    ],
    deps = ["//npu:runtime"],
)

pytest_test(
    name = "kernels_test",
    srcs = ["test_kernels.py"],
    deps = ["//npu:runtime"],
)

kernel_libraries(
    name = "sanitized_libraries",
    testonly = True,
    extra_flags = [
        "-O1",
        "-fsanitize=address",
    ],
    folder = "sanitized",
)

pytest_test(
    name = "sanitized_kernels_test",
    timeout = "long",
    srcs = ["test_sanitized_kernels.py"],
    data = [
        "test_kernels.py",
        ":sanitized_libraries",
    ],
    deps = ["//npu:runtime"],
)

pytest_test(
    name = "llm_test",
    timeout = "long",
    srcs = [
        "test_checkpoints.py",
        "test_hub.py",
        "test_invariance.py",
        "test_llm.py",
        "test_text.py",
    ],
    deps = [":tiny"],
)

pytest_test(
    name = "drafting_test",
    timeout = "long",
    srcs = ["test_drafting.py"],
    deps = [":tiny"],
)

pytest_test(
    name = "oracles_test",
    timeout = "long",
    srcs = ["test_against_oracles.py"],
    deps = [
        ":plain_grok",
        ":real_model",
        ":tiny",
    ],
)

pytest_test(
    name = "cli_test",
    timeout = "long",
    srcs = ["test_cli.py"],
    deps = [
        ":real_model",
        ":tiny",
        "//npu:cli",
    ],
)
