load("@rules_python//python:defs.bzl", "py_binary")

py_binary(
    name = "cli",
    srcs = ["//npu/treadle/cli:main.py"],
    main = "//npu/treadle/cli:main.py",
    visibility = [":__subpackages__"],
    deps = [
        "//npu/treadle",
        "//npu/treadle/cli",
    ],
)

# The binary itself cannot have this name, which the package's folder has.
alias(
    name = "treadle",
    actual = ":cli",
    visibility = ["//visibility:public"],
)
