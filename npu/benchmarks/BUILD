load("@rules_python//python:defs.bzl", "py_binary", "py_library")

py_library(
    name = "transformers_peer",
    srcs = ["transformers_peer.py"],
    imports = [".."],
    deps = ["//tools:treadle_common"],
)

py_library(
    name = "gpu",
    srcs = glob(["gpu/*.py"]),
    imports = [".."],
    visibility = ["//npu/tests:__subpackages__"],
    deps = [
        ":transformers_peer",
        "//npu:cli",
    ],
)

py_binary(
    name = "gpu_run",
    srcs = ["gpu_run.py"],
    data = glob(["shapes/**"]),
    deps = [
        ":gpu",
        "//tools:treadle_common",
    ],
)

py_binary(
    name = "constraints",
    srcs = ["constraints.py"],
    deps = ["//npu:cli"],
)

py_binary(
    name = "gguf_speed",
    srcs = ["gguf_speed.py"],
    deps = ["//npu:cli"],
)

py_binary(
    name = "embedding_speed",
    srcs = ["embedding_speed.py"],
    deps = ["//npu:cli"],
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
    deps = [
        ":transformers_peer",
        "//npu:cli",
    ],
)

py_binary(
    name = "ranks",
    srcs = ["ranks.py"],
    deps = [
        "//launcher:treadle_launcher",
        "//npu:cli",
    ],
)
