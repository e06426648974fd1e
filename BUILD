load("@rules_python//python:defs.bzl", "py_library")

exports_files([
    ".bazelversion",
    ".clang-format",
    "bazelw",
    "docs/machines.md",
    "pyproject.toml",
])

py_library(
    name = "conftest",
    testonly = True,
    srcs = ["conftest.py"],
    visibility = ["//:__subpackages__"],
)
