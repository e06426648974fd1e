load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "plans_test",
    timeout = "long",
    srcs = [
        "test_families.py",
        "test_plans.py",
    ],
    data = [
        "rank_program.py",
        "//npu/tests:released_formats",
    ],
    slow = True,
    tags = ["exclusive"],
    deps = [
        "//launcher:treadle_launcher",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "shared_memory_test",
    srcs = ["test_shared_memory.py"],
    deps = [
        "//npu/treadle/backends",
        "//npu/treadle/distributed",
    ],
)
