load("//npu/treadle:folder.bzl", "runtime_folder")

runtime_folder(
    name = "distributed",
    deps = [
        "//npu/treadle/backends",
        "//npu/treadle/config",
    ],
)
