load("//npu/treadle:folder.bzl", "runtime_folder")

runtime_folder(
    name = "common_utils",
    deps = [
        "//npu/treadle/backends",
        "//npu/treadle/config",
        "//npu/treadle/runtime",
        "//npu/treadle/weights",
    ],
)
