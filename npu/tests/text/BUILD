load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "text_test",
    timeout = "long",
    srcs = ["test_text.py"],
    deps = ["//npu/tests:tiny"],
)

pytest_test(
    name = "replies_test",
    timeout = "long",
    srcs = ["test_replies.py"],
    slow = True,
    deps = [
        "//npu/tests:chats",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "oracles_test",
    timeout = "long",
    srcs = [
        "test_completions.py",
        "test_tokenizers.py",
    ],
    data = ["saved_tokenizers.py"],
    deps = [
        "//npu:cli",
        "//npu/tests:tiny",
    ],
)
