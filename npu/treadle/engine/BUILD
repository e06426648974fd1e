load("//npu/treadle:folder.bzl", "runtime_folder")

runtime_folder(
    name = "engine",
    deps = [
        "//npu/treadle/backends",
        "//npu/treadle/config",
        "//npu/treadle/text",
    ],
)
