load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "recipes_test",
    timeout = "long",
    srcs = ["test_recipes.py"],
    deps = ["//npu/treadle/config"],
)
