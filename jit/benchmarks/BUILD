load("@rules_python//python:defs.bzl", "py_binary")

py_binary(
    name = "jit_speed",
    srcs = ["jit_speed.py"],
    deps = [
        "//jit:treadle_jit",
        "//tools:treadle_common",
    ],
)

# It needs mace-torch, which is not in the lock: set TREADLE_PYTHON to an environment that has it.
py_binary(
    name = "mace_speed",
    srcs = ["mace_speed.py"],
    visibility = ["//jit/tests:__pkg__"],
    deps = [
        "//jit:treadle_jit",
        "//tools:treadle_common",
    ],
)
