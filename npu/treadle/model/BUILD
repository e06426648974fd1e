load("//npu/treadle:folder.bzl", "runtime_folder")

runtime_folder(
    name = "model",
    deps = [
        "//npu/treadle/backends",
        "//npu/treadle/config",
        "//npu/treadle/distributed",
        "//npu/treadle/weights",
    ],
)
