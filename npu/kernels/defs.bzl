"""Builds the kernel libraries."""

load("@rules_cc//cc:defs.bzl", "cc_binary")
load(":sources.bzl", "COMPILE_FLAGS", "INSTRUCTION_SETS", "LINK_FLAGS")

def kernel_libraries(name, folder, instruction_sets = INSTRUCTION_SETS, extra_flags = [], extra_srcs = [], **kwargs):
    """Makes `<folder>/libkernels_<set>.so` for each instruction set, and a filegroup of those that suit the target.

    Args:
      name: the filegroup's name.
      folder: where the libraries go, within the package.
      instruction_sets: as INSTRUCTION_SETS.
      extra_flags: for the compiler and the linker, after the usual ones.
      extra_srcs: headers that the flags name.
      **kwargs: passed on to each library.
    """
    libraries = []
    for instruction_set, target in instruction_sets.items():
        library = "{}/libkernels_{}.so".format(folder, instruction_set)
        cpu = ["@platforms//cpu:" + target["machine"]] if target["machine"] else []
        cc_binary(
            name = library,
            srcs = ["//npu/kernels:sources"] + extra_srcs,
            copts = COMPILE_FLAGS + target["flags"] + extra_flags,
            linkopts = LINK_FLAGS + extra_flags,
            linkshared = True,
            target_compatible_with = cpu,
            **kwargs
        )
        libraries += select({cpu[0]: [library], "//conditions:default": []}) if cpu else [library]
    native.filegroup(name = name, srcs = libraries, testonly = kwargs.get("testonly", False))
