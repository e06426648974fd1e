load("@rules_python//python:defs.bzl", "py_binary", "py_library")
load("//npu/kernels:defs.bzl", "kernel_libraries")

package(default_visibility = [":__subpackages__"])

genrule(
    name = "bindings",
    srcs = ["//npu/kernels:bindings.py"],
    outs = ["treadle/backends/cpu/_bindings.py"],
    cmd = "cp $< $@",
)

kernel_libraries(
    name = "kernel_libraries",
    folder = "treadle/backends/cpu",
)

# The library: it imports only tools/ and the generated bindings.
py_library(
    name = "runtime",
    srcs = [":bindings"] + glob(
        ["treadle/**/*.py"],
        exclude = [
            "treadle/backends/ascend/jit.py",
            "treadle/backends/cpu/_bindings.py",
            "treadle/cli/**",
        ],
    ),
    data = [":kernel_libraries"],
    imports = ["."],
    deps = ["//tools:treadle_common"],
)

# Joins the runtime to the JIT.
py_library(
    name = "ascend_jit",
    srcs = ["treadle/backends/ascend/jit.py"],
    deps = [
        ":runtime",
        "//jit:treadle_jit",
    ],
)

py_binary(
    name = "cli",
    srcs = glob(["treadle/cli/*.py"]),
    main = "treadle/cli/main.py",
    deps = [
        ":runtime",
        "//launcher:treadle_launcher",
    ],
)

# The binary itself cannot have this name, which the package's folder has.
alias(
    name = "treadle",
    actual = ":cli",
    visibility = ["//visibility:public"],
)
