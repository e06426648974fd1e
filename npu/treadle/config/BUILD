load("//npu/treadle:folder.bzl", "runtime_folder")

runtime_folder(
    name = "config",
)
