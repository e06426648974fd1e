"""One declaration makes a pytest target for each kind of hardware."""

load("@hardware//:present.bzl", "PRESENT")
load("@rules_python//python:defs.bzl", "py_test")

def pytest_test(name, srcs, hardware = ["cpu"], slow = False, timeout = None, deps = [], data = [], tags = [], **kwargs):
    """Makes `name` for the CPU and `name_<tag>` for other hardware, each running the tests with that mark.

    Bazel reports a target as SKIPPED on a machine without its hardware, or as FAILED with `--config=require_hardware`.

    Args:
      name: the name of the CPU target.
      srcs: the test files.
      hardware: any of cpu, gpu, multi_gpu, ascend and trtllm. A test with no hardware mark counts as cpu.
      slow: whether to add `name_slow`, tagged `slow`, for the CPU tests marked `slow`.
      timeout: as in py_test, except that `name_slow` always has an hour.
      deps: as in py_test.
      data: as in py_test.
      tags: as in py_test.
      **kwargs: passed on to py_test.
    """
    variants = [(name if tag == "cpu" else name + "_" + tag, [tag]) for tag in hardware]
    if slow:
        variants.append((name + "_slow", ["cpu", "slow"]))
    for target, marks in variants:
        selection = " and ".join(marks if "slow" in marks else marks + ["not slow"])
        py_test(
            name = target,
            srcs = srcs + ["//tools/bazel:pytest_main.py"],
            main = "//tools/bazel:pytest_main.py",
            args = ["-m", repr(selection)] + ["$(rootpath {})".format(src) for src in srcs],
            timeout = "eternal" if "slow" in marks else timeout,
            deps = deps + ["//:conftest"],
            data = data + ["//:pyproject.toml"],
            tags = tags + [mark for mark in marks if mark not in tags],
            target_compatible_with = [] if PRESENT[marks[0]] else select({
                "@hardware//:required": [],
                "//conditions:default": ["@platforms//:incompatible"],
            }),
            **kwargs
        )
