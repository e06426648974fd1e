load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "gptq_test",
    timeout = "long",
    srcs = ["test_gptq.py"],
    deps = ["//npu:runtime"],
)

pytest_test(
    name = "models_test",
    timeout = "long",
    srcs = ["test_models.py"],
    data = glob(["formats/**"]),
    slow = True,
    tags = ["exclusive"],
    deps = [
        "//launcher:treadle_launcher",
        "//npu:cli",
        "//npu/tests:real_model",
        "//npu/tests:tiny",
    ],
)
