load("//npu/treadle:folder.bzl", "runtime_folder")

runtime_folder(
    name = "runtime",
    deps = [
        "//npu/treadle/backends",
        "//npu/treadle/config",
        "//npu/treadle/distributed",
        "//npu/treadle/engine",
        "//npu/treadle/model",
        "//npu/treadle/text",
        "//npu/treadle/weights",
    ],
)
