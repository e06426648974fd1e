load("@rules_cc//cc:defs.bzl", "cc_test")
load("//npu/kernels:defs.bzl", "kernel_libraries")
load("//npu/kernels:sources.bzl", "COMPILE_FLAGS", "INSTRUCTION_SETS")
load("//tools/bazel:pytest.bzl", "pytest_test")

KERNEL_TESTS = [
    "test_blocks.py",
    "test_kernels.py",
    "test_sampling.py",
]

pytest_test(
    name = "kernels_test",
    srcs = KERNEL_TESTS + ["test_threads.py"],
    deps = ["//npu/tests:tiny"],
)

# Instruction sets that few build machines have, with SIMDe's stand-ins for their intrinsics.
kernel_libraries(
    name = "emulated_libraries",
    testonly = True,
    extra_flags = ["-O1"],
    extra_srcs = glob(["as_*.h"]),
    folder = "emulated",
    instruction_sets = {
        name: {
            "flags": INSTRUCTION_SETS["avx2"]["flags"][1:] + [
                INSTRUCTION_SETS[name]["flags"][0],
                "-include",
                "{}/as_{}.h".format(
                    package_name(),
                    name,
                ),
            ],
            "machine": "x86_64",
        }
        for name in [
            "arm_dotprod",
            "avx_vnni",
        ]
    },
    deps = ["@simde"],
)

# The narrowest vectors and the widest.
kernel_libraries(
    name = "sanitized_libraries",
    testonly = True,
    extra_flags = [
        "-O1",
        "-DTREADLE_UNROLL=",
        "-fsanitize=address",
    ],
    folder = "sanitized",
    instruction_sets = {name: INSTRUCTION_SETS[name] for name in [
        "avx512_vnni",
        "portable",
    ]},
)

pytest_test(
    name = "other_builds_test",
    timeout = "long",
    srcs = ["test_other_builds.py"],
    data = KERNEL_TESTS + [
        ":emulated_libraries",
        ":sanitized_libraries",
    ],
    tags = ["slow"],  # It builds four more libraries.
    deps = [
        "//npu/treadle/backends",
        "//npu/treadle/engine",
    ],
)

cc_test(
    name = "thread_pool_test",
    srcs = [
        "thread_pool_test.cc",
        "//npu/kernels:threads",
    ],
    copts = COMPILE_FLAGS + ["-fsanitize=thread"],
    linkopts = ["-fsanitize=thread"],
    tags = ["cpu"],
    deps = ["@googletest//:gtest_main"],
)
