"""The order of the runtime's folders, which Bazel's visibility enforces."""

load("@rules_python//python:defs.bzl", "py_library")

# A folder may depend only on those of earlier lines. docs/architecture.md says what each is for.
ORDER = [
    ["config"],
    ["text", "weights"],
    ["backends"],
    ["distributed"],
    ["model"],
    ["engine"],
    ["runtime"],
    ["bench", "common_utils", "server"],
    ["cli"],
]

def runtime_folder(name, deps = [], generated = [], exclude = [], **kwargs):
    """The library of one folder.

    Args:
      name: the folder's.
      deps: what it imports, beside tools/.
      generated: sources that a rule makes.
      exclude: sources that belong to another target.
      **kwargs: passed on to py_library.
    """
    (own,) = [index for index, line in enumerate(ORDER) if name in line]
    later = ["//npu/treadle/{}:__pkg__".format(folder) for line in ORDER[own + 1:] for folder in line]
    py_library(
        name = name,
        srcs = generated + native.glob(["**/*.py"], exclude = exclude),
        imports = ["../.."],
        visibility = later + ["//npu:__pkg__", "//npu/tests:__subpackages__", "//npu/treadle:__pkg__"],
        deps = deps + ["//tools:treadle_common"],
        **kwargs
    )
    native.filegroup(name = "build_file", srcs = ["BUILD"], visibility = ["//npu/tests:__pkg__"])
