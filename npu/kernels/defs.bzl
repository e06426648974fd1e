"""Builds the kernel libraries."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load(":sources.bzl", "COMPILE_FLAGS", "INSTRUCTION_SETS", "LINK_FLAGS")

def kernel_libraries(name, folder, extra_flags = [], **kwargs):
    """Makes `<folder>/libkernels_<set>.so` for each instruction set, and a filegroup of those that suit the target.

    `<name>_<set>_objects` is what the libraries that are based on that set share with it.

    Args:
      name: the filegroup's name.
      folder: where the libraries go, within the package.
      extra_flags: for the compiler and the linker, after the usual ones.
      **kwargs: passed on to every target.
    """
    libraries = []
    for instruction_set, target in INSTRUCTION_SETS.items():
        library = "{}/libkernels_{}.so".format(folder, instruction_set)
        cpu = ["@platforms//cpu:" + target["machine"]] if target["machine"] else []
        copts = COMPILE_FLAGS + target["flags"] + extra_flags
        objects = "{}_{}_objects".format(name, target["base"] or instruction_set)
        if not target["base"]:
            cc_library(
                name = objects,
                srcs = ["//npu/kernels:headers", "//npu/kernels:shared_sources"],
                copts = copts,
                linkstatic = True,
                target_compatible_with = cpu,
                alwayslink = True,
                **kwargs
            )
        cc_binary(
            name = library,
            srcs = [
                "//npu/kernels:headers",
                "//npu/kernels:dot_source" if target["base"] else "//npu/kernels:replaced_sources",
            ],
            copts = copts,
            linkopts = LINK_FLAGS + extra_flags,
            linkshared = True,
            target_compatible_with = cpu,
            deps = [":" + objects],
            **kwargs
        )
        libraries += select({cpu[0]: [library], "//conditions:default": []}) if cpu else [library]
    native.filegroup(name = name, srcs = libraries, **kwargs)
