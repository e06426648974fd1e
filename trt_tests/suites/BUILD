load("@rules_python//python:defs.bzl", "py_library")
load("//tools/bazel:pytest.bzl", "pytest_test")

exports_files(["test_grok.py"])

MPIRUN = {"MPIRUN": "$(rootpath @open_mpi//:mpirun)"}

py_library(
    name = "models",
    testonly = True,
    srcs = [
        "faults.py",
        "smollm2.py",
        "tiny_grok.py",
    ],
    deps = [
        "//tools:treadle_common",
        "//trt_tests:commands",
        "//trt_tests:conftest",
        "//trt_tests:treadle_qualify",
    ],
)

pytest_test(
    name = "tiny_grok_test",
    timeout = "long",
    srcs = ["test_tiny_grok.py"],
    data = ["@open_mpi//:mpirun"],
    env = MPIRUN,
    slow = True,
    tags = ["exclusive"],
    deps = [":models"],
)

pytest_test(
    name = "smollm2_135m_test",
    timeout = "long",
    srcs = ["test_smollm2_135m.py"],
    data = ["@smollm2_135m"],
    slow = True,
    tags = ["slow"],
    deps = [":models"],
)

pytest_test(
    name = "smollm2_360m_test",
    timeout = "long",
    srcs = ["test_smollm2_360m.py"],
    data = [
        "@open_mpi//:mpirun",
        "@smollm2_360m",
    ],
    env = MPIRUN,
    tags = ["exclusive"],
    deps = [":models"],
)

# Outside the sandbox, so that it can download the model into the user's cache.
pytest_test(
    name = "granite_test",
    timeout = "eternal",
    srcs = ["test_granite.py"],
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
    deps = [":models"],
)

# Tagged slow, to be out of the default run, because two GPUs satisfy the tags and it needs eight.
pytest_test(
    name = "grok_test",
    timeout = "eternal",
    srcs = ["test_grok.py"],
    env_inherit = [
        "CUDA_VISIBLE_DEVICES",
        "LD_LIBRARY_PATH",
        "LLM_MODELS_ROOT",
        "LLM_ROOT",
        "PATH",
    ],
    hardware = [
        "multi_gpu",
        "trtllm",
    ],
    tags = [
        "exclusive",
        "no-sandbox",
        "slow",
    ],
    deps = [":models"],
)

pytest_test(
    name = "tiny_grok_device_test",
    timeout = "long",
    srcs = ["test_tiny_grok_gpu.py"],
    hardware = ["gpu"],
    deps = [":models"],
)
