load("//npu/treadle:folder.bzl", "runtime_folder")

exports_files(["main.py"])

runtime_folder(
    name = "cli",
    deps = [
        "//launcher:treadle_launcher",
        "//npu/treadle/backends",
        "//npu/treadle/bench",
        "//npu/treadle/config",
        "//npu/treadle/distributed",
        "//npu/treadle/engine",
        "//npu/treadle/model",
        "//npu/treadle/runtime",
        "//npu/treadle/server",
        "//npu/treadle/text",
        "//npu/treadle/weights",
    ],
)
