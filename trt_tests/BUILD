load("@rules_python//python:defs.bzl", "py_binary", "py_library")

package(default_visibility = [":__subpackages__"])

py_library(
    name = "treadle_qualify",
    srcs = glob(["treadle_qualify/**/*.py"]),
    data = [
        "treadle_qualify/data/summarize.jsonl",
        "treadle_qualify/models.toml",
        "treadle_qualify/py.typed",
        "treadle_qualify/report/page.html",
    ],
    imports = ["."],
    deps = ["//tools:treadle_common"],
)

# The harness imports neither command. It starts them as `python -m ...`, exactly as it does when installed.
py_library(
    name = "commands",
    data = [
        "//launcher:fabric_run",
        "//npu:treadle",
    ],
    imports = [
        "../jit",
        "../launcher",
        "../npu",
    ],
)

py_binary(
    name = "qualify",
    srcs = ["treadle_qualify/cli.py"],
    main = "treadle_qualify/cli.py",
    visibility = ["//visibility:public"],
    deps = [
        ":commands",
        ":treadle_qualify",
    ],
)

py_library(
    name = "conftest",
    testonly = True,
    srcs = ["conftest.py"],
    deps = [":treadle_qualify"],
)
