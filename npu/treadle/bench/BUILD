load("//npu/treadle:folder.bzl", "runtime_folder")

runtime_folder(
    name = "bench",
    deps = [
        "//npu/treadle/backends",
        "//npu/treadle/config",
        "//npu/treadle/model",
        "//npu/treadle/runtime",
    ],
)
