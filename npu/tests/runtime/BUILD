load("//tools/bazel:pytest.bzl", "pytest_test")

pytest_test(
    name = "llm_test",
    timeout = "long",
    srcs = [
        "test_chat.py",
        "test_llm.py",
        "test_sampling.py",
        "test_timing.py",
    ],
    deps = [
        "//npu/tests:chats",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "lora_test",
    srcs = ["test_lora.py"],
    slow = True,
    deps = [
        "//npu:cli",
        "//npu/tests:gguf_files",
        "//npu/tests:tiny",
        "//npu/tests/server:served",
    ],
)

# Outside the sandbox, so that it can download the model into the user's cache.
pytest_test(
    name = "agent_test",
    timeout = "long",
    srcs = ["test_agent.py"],
    env_inherit = [
        "HF_ENDPOINT",
        "HF_HOME",
        "HF_HUB_DISABLE_XET",
        "HOME",
        "REQUESTS_CA_BUNDLE",
        "SSL_CERT_FILE",
    ],
    hardware = [],
    slow = True,
    tags = [
        "exclusive",
        "no-sandbox",
    ],
    deps = [
        "//npu/tests:chats",
        "//npu/treadle",
    ],
)

pytest_test(
    name = "invariance_test",
    timeout = "long",
    srcs = [
        "test_invariance.py",
        "test_reuse.py",
    ],
    slow = True,
    deps = ["//npu/tests:tiny"],
)

pytest_test(
    name = "drafting_test",
    timeout = "long",
    srcs = ["test_drafting.py"],
    deps = ["//npu/tests:tiny"],
)

pytest_test(
    name = "overlap_test",
    srcs = ["test_overlap.py"],
    deps = [
        "//npu/tests:late",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "export_test",
    timeout = "long",
    srcs = ["test_export.py"],
    data = ["//npu/tests:released_formats"],
    slow = True,
    deps = [
        "//npu:cli",
        "//npu/tests:tiny",
    ],
)

pytest_test(
    name = "embeddings_test",
    timeout = "long",
    srcs = ["test_embeddings.py"],
    slow = True,
    deps = [
        "//npu:cli",
        "//npu/tests/server:served",
    ],
)

pytest_test(
    name = "gptq_test",
    timeout = "long",
    srcs = ["test_gptq.py"],
    deps = ["//npu/treadle/runtime"],
)

pytest_test(
    name = "int4_test",
    timeout = "long",
    srcs = ["test_int4.py"],
    data = ["//npu/tests:released_formats"],
    slow = True,
    tags = ["exclusive"],
    deps = [
        "//launcher:treadle_launcher",
        "//npu:cli",
        "//npu/tests:real_model",
        "//npu/tests:tiny",
    ],
)
