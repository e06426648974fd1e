load("//npu/treadle:folder.bzl", "runtime_folder")

runtime_folder(
    name = "server",
    deps = [
        "//npu/treadle/config",
        "//npu/treadle/engine",
        "//npu/treadle/runtime",
        "//npu/treadle/text",
    ],
)
