load(":sources.bzl", "SOURCES")

package(default_visibility = ["//npu:__subpackages__"])

genrule(
    name = "generate",
    srcs = ["ops.yaml"],
    outs = [
        "ops.h",
        "dispatch.cc",
        "bindings.py",
    ],
    cmd = "$(execpath //codegen/treadle_codegen/kernel_ops:generate) $< $(OUTS)",
    tools = ["//codegen/treadle_codegen/kernel_ops:generate"],
)

filegroup(
    name = "sources",
    srcs = glob(SOURCES + ["**/*.h"]) + [
        "dispatch.cc",
        "ops.h",
    ],
)

filegroup(
    name = "threads",
    srcs = glob(["threads/*"]) + ["abi.h"],
)
