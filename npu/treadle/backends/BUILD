load("@rules_python//python:defs.bzl", "py_library")
load("//npu/kernels:defs.bzl", "kernel_libraries")
load("//npu/treadle:folder.bzl", "runtime_folder")

package(default_visibility = ["//npu/tests:__subpackages__"])

genrule(
    name = "bindings",
    srcs = ["//npu/kernels:bindings.py"],
    outs = ["cpu/_bindings.py"],
    cmd = "cp $< $@",
)

# The one build of the kernels, which every command and test loads.
kernel_libraries(
    name = "kernel_libraries",
    folder = "cpu",
)

runtime_folder(
    name = "backends",
    data = [":kernel_libraries"],
    exclude = [
        "ascend/jit.py",
        "cpu/_bindings.py",
    ],
    generated = [":bindings"],
    deps = [
        "//npu/treadle/weights",
    ],
)

# Joins the Ascend backend to the JIT.
py_library(
    name = "ascend_jit",
    srcs = ["ascend/jit.py"],
    deps = [
        ":backends",
        "//jit:treadle_jit",
    ],
)
