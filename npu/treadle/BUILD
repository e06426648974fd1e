load("@rules_python//python:defs.bzl", "py_library")

# What `import treadle` gives.
py_library(
    name = "treadle",
    srcs = ["__init__.py"],
    data = ["py.typed"],
    imports = [".."],
    visibility = ["//npu:__subpackages__"],
    deps = [
        "//npu/treadle/config",
        "//npu/treadle/runtime",
    ],
)
