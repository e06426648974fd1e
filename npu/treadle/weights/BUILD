load("//npu/treadle:folder.bzl", "runtime_folder")

runtime_folder(
    name = "weights",
    deps = [
        "//npu/treadle/config",
    ],
)
