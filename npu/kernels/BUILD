load(":sources.bzl", "DOT_SOURCE", "REPLACED_SOURCES", "SOURCES")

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
    name = "headers",
    srcs = glob(["*.h"]) + ["ops.h"],
)

filegroup(
    name = "shared_sources",
    srcs = [source for source in SOURCES if source not in REPLACED_SOURCES] + ["dispatch.cc"],
)

filegroup(
    name = "replaced_sources",
    srcs = REPLACED_SOURCES,
)

filegroup(
    name = "dot_source",
    srcs = [DOT_SOURCE],
)
