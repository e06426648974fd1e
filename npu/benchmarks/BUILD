load("@rules_python//python:defs.bzl", "py_binary")

py_binary(
    name = "gpu_run",
    srcs = ["gpu_run.py"],
    data = glob(["shapes/**"]),
    deps = [
        "//npu:cli",
        "//tools:treadle_common",
    ],
)

py_binary(
    name = "drafting",
    srcs = ["drafting.py"],
    deps = ["//npu:cli"],
)

py_binary(
    name = "server_share",
    srcs = ["server_share.py"],
    deps = [
        "//npu:cli",
        "//tools:treadle_common",
    ],
)

py_binary(
    name = "overheads",
    srcs = ["overheads.py"],
    deps = ["//npu:cli"],
)

py_binary(
    name = "speed_table",
    srcs = ["speed_table.py"],
    deps = ["//npu:cli"],
)
