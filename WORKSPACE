# Not "treadle": a folder with the workspace's name leads sys.path, and would hide the package.
workspace(name = "treadle_monorepo")

# Bazel would download these rule sets. The stand-ins let it start with only a package mirror.
[
    local_repository(
        name = name,
        path = "tools/bazel/offline_rules",
    )
    for name in [
        "bazel_skylib",
        "rules_cc",
        "rules_license",
        "rules_python",
    ]
]

load("//tools/bazel:googletest.bzl", "googletest")
load("//tools/bazel:hardware.bzl", "hardware")
load("//tools/bazel:hub_model.bzl", "hub_model")
load("//tools/bazel:mpi.bzl", "open_mpi")
load("//tools/bazel:python_env.bzl", "python_env")
load("//tools/bazel:simde.bzl", "simde")
load("//tools/bazel:torch_cc.bzl", "torch_cc")
load("//tools/bazel:torch_npu_wheel.bzl", "torch_npu_wheel")

python_env(
    name = "python_env",
    lock = "//:requirements.lock",
)

register_toolchains("@python_env//:toolchain")

hardware(name = "hardware")

hub_model(
    name = "smollm2_135m",
    model = "HuggingFaceTB/SmolLM2-135M-Instruct",
)

hub_model(
    name = "smollm2_360m",
    model = "HuggingFaceTB/SmolLM2-360M-Instruct",
)

hub_model(
    name = "gpt2",
    model = "openai-community/gpt2",
)

hub_model(
    name = "granite_4_350m",
    model = "ibm-granite/granite-4.0-350m",
)

hub_model(
    name = "all_minilm",
    model = "sentence-transformers/all-MiniLM-L6-v2",
)

hub_model(
    name = "e5_small",
    model = "intfloat/e5-small-v2",
)

hub_model(
    name = "ms_marco_minilm",
    model = "cross-encoder/ms-marco-MiniLM-L6-v2",
)

googletest(name = "googletest")

simde(name = "simde")

torch_cc(name = "torch_cc")

open_mpi(name = "open_mpi")

torch_npu_wheel(
    name = "torch_npu_wheel",
    script = "//npu/tests/backends/ascend:wheel_file.py",
)
